// The target layer: all that differs between chips. A target has two headers, and the constants of its row in
// core/targets.py.
//
//   instructions.cuh                one function per instruction; the CPU emulator replaces this file alone
//   mma.cuh, mfma.cuh or wmma.cuh   `Mma`, the matrix product C[16][kCols] += A[16][16] B[16][kCols], and
//                                   which lane holds which element; and `WideMma`, the same with 16 columns
//
// hopper/ adds wgmma and TMA, for the kernels that are written for that chip.
//
// "Warp" also stands for an AMD wavefront, and kLanes is its width.
#pragma once
#include "generated/mma.cuh"  // the one of those three that the target's row names

namespace rtc {

RTC_FN int warp_in_block() { return uniform(thread_index() / kLanes); }

template <int kWarps>
RTC_FN u32 warp_in_grid() { return block_index() * kWarps + warp_in_block(); }

// The value that lane `source` holds, for any type of 4 or 8 bytes.
template <class T>
RTC_FN T shuffle(T value, int source) {
  auto words = bit_cast<Vector<u32, sizeof(T) / 4>>(value);
#pragma unroll
  for (int i = 0; i < int(sizeof(T) / 4); ++i) words[i] = shuffle_word(words[i], source);
  return bit_cast<T>(words);
}

// Reductions over the lanes whose ids differ only in the bits of `lane_mask`. All of those lanes get the result.
RTC_FN float warp_max(float x, int lane_mask = kLanes - 1) {
#pragma unroll
  for (int bit = kLanes / 2; bit > 0; bit /= 2)
    if (bit & lane_mask) x = fmaxf(x, shuffle(x, lane() ^ bit));
  return x;
}

RTC_FN float warp_sum(float x, int lane_mask = kLanes - 1) {
#pragma unroll
  for (int bit = kLanes / 2; bit > 0; bit /= 2)
    if (bit & lane_mask) x += shuffle(x, lane() ^ bit);
  return x;
}

// Inclusive scan: the sum over this lane and those below it.
template <class T>
RTC_FN T warp_prefix_sum(T x) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    const T below = shuffle(x, max(lane() - step, 0));
    if (lane() >= step) x += below;
  }
  return x;
}

RTC_FN bool warp_any(bool condition) { return ballot(condition) != 0; }
RTC_FN int warp_count(bool condition) { return count_bits(ballot(condition)); }
RTC_FN int lowest_bit(u32 bits) { return count_bits(~bits & (bits - 1)); }  // 32 if there is none

// Copies 4 or 16 bytes to shared memory through registers, or writes zeros unless `wanted`. The source must be readable
// either way. `start` loads, and `flush` waits for the load and stores, so a warp can compute between the two.
template <int kBytes, bool kReadOnce>
struct RegisterCopy {
  using Words = Vector<u32, kBytes / 4>;
  Words words;
  SharedPointer to;
  bool keep;

  RTC_FN void start(void* smem, const char* source, bool wanted, int smem_offset = 0) {
    words = load_global<Words, kReadOnce>(source);
    to = to_shared(smem) + smem_offset;
    keep = wanted;
  }

  RTC_FN void flush() const {
    Words kept;
#pragma unroll
    for (int i = 0; i < kBytes / 4; ++i) kept[i] = keep ? words[i] : 0;
    store_shared(to, kept);
  }
};

// The copy that suits the target. Start all of a tile's copies, flush them all, commit them, and wait for them.
template <int kBytes, bool kReadOnce = false>
using AsyncCopy =
    typename Conditional<kAsyncCopy, DirectCopy<kBytes, kReadOnce>, RegisterCopy<kBytes, kReadOnce>>::Type;

// Sets each value of an accumulator tile to change(value, the lane's column, row of the tile).
template <class Layout = WideMma, int kBlocks, class Change>
RTC_FN void update(typename Layout::C (&s)[kBlocks], Change change) {
#pragma unroll
  for (int b = 0; b < kBlocks; ++b)
#pragma unroll
    for (int i = 0; i < Layout::kValues; ++i)
      s[b].v[i] = change(s[b].v[i], Layout::lane_col(i), 16 * b + Layout::row(i));
}

// A bit for each of the lane's rows of an accumulator tile that comes before `row`.
template <class Layout, int kRows>
RTC_FN u32 rows_before(int row) {
  constexpr u32 kRun = Layout::kAdjacentRows, kPeriod = 16 * kRun * Layout::kLaneCols / Layout::kValues;
  const u32 rows = clamp(row - Layout::row(0), 0, kRows);
  return u32((u64(1) << (rows / kPeriod * kRun + min(rows % kPeriod, kRun))) - 1);
}

// Which of those bits stands for value i of a block of 16 rows.
template <class Layout = WideMma>
RTC_FN constexpr int row_bit(int block, int i) {
  return block * Layout::kValues / Layout::kLaneCols + Layout::lane_row(i);
}

// c += a b, over the kMmaDepth fragments that one instruction takes.
template <Dtype kType, class Layout = WideMma>
RTC_FN void accumulate(WideMma::C& c, const WideMma::A (&a)[kMmaDepth], const WideMma::B (&b)[kMmaDepth]) {
  if constexpr (kMmaDepth == 1) Layout::template accumulate<kType>(c, a[0], b[0]);
  else Layout::template accumulate<kType>(c, a, b);
}

// Keeps the products that lead to these accumulators from being put off to a later part of the loop.
template <class C, int kCount>
RTC_FN void finish_products(const C (&c)[kCount]) {
#pragma unroll
  for (int n = 0; n < kCount; ++n) compute_now(c[n].v[0]);
}

// With programmatic dependent launch (PDL), a kernel starts while the previous one still runs, which hides the launch
// gap. Until pdl_wait() returns, it must write no global memory, and whatever it reads may be stale or torn.
RTC_FN void pdl_wait_and_launch_dependents() {
  pdl_wait();
  pdl_launch_dependents();
}

// A short kernel after a long one spends most of its time on instruction cache misses. So with `warms_icache` it runs
// body(true), which must store nothing, before the PDL wait. After the wait it runs body(false).
template <class Body>
RTC_FN void warm_icache_then_pdl_wait(bool warms_icache, Body body) {
#pragma unroll 1
  for (bool is_warmup = kPdl && warms_icache;; is_warmup = false) {
    if (!is_warmup) pdl_wait();
    body(is_warmup);
    if (!is_warmup) return;
  }
}

}  // namespace rtc
