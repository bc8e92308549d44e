// The target layer: all that differs between chips. Each vendor has two headers.
//
//   instructions.cuh  one function per instruction; the CPU emulator replaces this file alone
//   mma.cuh           `Mma`, the matrix product C[16][kCols] += A[16][16] B[16][kCols], and
//                     which lane holds which element; and `WideMma`, the same with 16 columns
//
// hopper/ adds wgmma and TMA, for the kernels that are written for that chip.
//
// "Warp" also stands for an AMD wavefront, and kLanes is its width.
#pragma once
#include "generated/target.cuh"

#if RTC_AMD
#include "target/amd/mma.cuh"
#else
#include "target/nvidia/mma.cuh"
#endif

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

// Reductions over the lanes whose numbers differ only in the bits of `peers`. All of them get the result.
RTC_FN float warp_max(float x, int peers = kLanes - 1) {
#pragma unroll
  for (int bit = kLanes / 2; bit > 0; bit /= 2)
    if (bit & peers) x = fmaxf(x, shuffle(x, lane() ^ bit));
  return x;
}

RTC_FN float warp_sum(float x, int peers = kLanes - 1) {
#pragma unroll
  for (int bit = kLanes / 2; bit > 0; bit /= 2)
    if (bit & peers) x += shuffle(x, lane() ^ bit);
  return x;
}

// The sum over this lane and those below it.
RTC_FN i64 warp_prefix_sum(i64 x) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    const i64 below = shuffle(x, max(lane() - step, 0));
    if (lane() >= step) x += below;
  }
  return x;
}

RTC_FN bool warp_any(bool condition) { return ballot(condition) != 0; }
RTC_FN int warp_count(bool condition) { return count_bits(ballot(condition)); }
RTC_FN int lowest_bit(u32 bits) { return count_bits(~bits & (bits - 1)); }  // 32 if there is none

// Sets each value of a tile of results to change(value, lane column, row of the tile).
template <class Layout = WideMma, int kBlocks, class Change>
RTC_FN void update(typename Layout::C (&s)[kBlocks], Change change) {
#pragma unroll
  for (int b = 0; b < kBlocks; ++b)
#pragma unroll
    for (int i = 0; i < Layout::kValues; ++i)
      s[b].v[i] = change(s[b].v[i], Layout::lane_col(i), 16 * b + Layout::row(i));
}

// With dependent launch, a kernel is placed on the chip while the one before it still runs, which
// hides the launch gap. Until it has waited, it must write no global memory and trust none.
RTC_FN void follow_previous_kernel() {
  wait_for_previous_kernel();
  admit_next_kernel();
}

// The same, and then find_work(false). While the previous kernel may still be writing the inputs, find_work(true)
// guesses and prefetch_start() asks L2 for what the guess would read. A wrong one costs only bandwidth that was idle.
template <class FindWork, class PrefetchStart>
RTC_FN void guess_and_follow(FindWork find_work, PrefetchStart prefetch_start) {
#pragma unroll 1
  for (bool is_guess = kDependentLaunch;; is_guess = false) {
    find_work(is_guess);
    if (!is_guess) return;
    prefetch_start();
    follow_previous_kernel();
  }
}

// A short kernel after a long one spends most of its time fetching its own instructions. So if it `rehearses`, it
// first calls work(true), which must store nothing. Then it waits for the previous kernel, and calls work(false).
template <class Work>
RTC_FN void rehearse_and_wait(bool rehearses, Work work) {
#pragma unroll 1
  for (bool is_rehearsal = kDependentLaunch && rehearses;; is_rehearsal = false) {
    if (!is_rehearsal) wait_for_previous_kernel();
    work(is_rehearsal);
    if (!is_rehearsal) return;
  }
}

}  // namespace rtc
