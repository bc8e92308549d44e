// The exact top-k of each row of ranks, by radix selection. A block takes one token.
//
// Three passes over the row each find one digit of the k-th highest rank, from a histogram of the ranks that share the
// digits found so far. A fourth writes, in rising order, the positions of all higher ranks and of the first equal ones.
// No pass collects candidates, so clustered or equal scores can overflow nothing.
#include "generated/spec.cuh"
#include "sparse/ranks.cuh"

namespace rtc {

constexpr int kThreads = kWarps * kLanes;
constexpr int kDigitBits = 11, kBins = 1 << kDigitBits, kThreadBins = kBins / kThreads;
using FourRanks = Vector<u32, 4>;

// The leading digits of the k-th highest rank, and how many of the ranks that start with them are among the top k.
struct Threshold { u32 digits, wanted; };

struct Shared {
  u32 histogram[kBins];  // with the highest digit first
  i64 warp_sums[kWarps];
  Threshold found;
};
static_assert(sizeof(Shared) <= kSharedBytes);

struct Selection {
  Shared& smem;
  const char* ranks;
  int length;
  int own_warp = warp_in_block();

  struct Sums { i64 before, total; };

  // Over the block's threads.
  RTC_FN Sums prefix_sum(i64 x) const {
    const i64 in_warp = warp_prefix_sum(x);
    sync_block();
    if (lane() == kLanes - 1) smem.warp_sums[own_warp] = in_warp;
    sync_block();
    Sums sums = {in_warp - x, 0};
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      sums.before += warp < own_warp ? smem.warp_sums[warp] : 0;
      sums.total += smem.warp_sums[warp];
    }
    return sums;
  }

  // Rows are padded to whole vectors.
  RTC_FN FourRanks load(int first) const {
    return first < length ? read<FourRanks>(ranks + 4 * i64(first)) : FourRanks{};
  }

  // Counts the digit of `bits` bits that starts at bit `shift`, among the ranks whose higher bits are `digits`.
  RTC_FN void count_digits(u32 digits, int shift, int bits) const {
    constexpr int kAtOnce = 4;
    for (int bin = thread_index(); bin < kBins; bin += kThreads) smem.histogram[bin] = 0;
    sync_block();
#pragma unroll 1
    for (int first = 4 * thread_index(); first < length; first += kAtOnce * 4 * kThreads) {
      FourRanks loaded[kAtOnce];
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) loaded[n] = load(first + n * 4 * kThreads);
#pragma unroll
      for (int n = 0; n < 4 * kAtOnce; ++n) {
        const u32 high = loaded[n / 4][n % 4] >> shift;
        if (first + n / 4 * 4 * kThreads + n % 4 < length && high >> bits == digits)
          atomic_add(&smem.histogram[kBins - 1 - high % (1 << bits)], 1);
      }
    }
    sync_block();
  }

  // Appends the digit in whose bin the wanted ranks end.
  RTC_FN Threshold narrow(Threshold threshold, int bits) const {
    const int first_bin = thread_index() * kThreadBins;
    u32 counts[kThreadBins], sum = 0;
#pragma unroll
    for (int n = 0; n < kThreadBins; ++n) sum += counts[n] = smem.histogram[first_bin + n];
    u32 higher = prefix_sum(sum).before;
#pragma unroll
    for (int n = 0; n < kThreadBins; higher += counts[n++])
      if (higher < threshold.wanted && threshold.wanted <= higher + counts[n])
        smem.found = {threshold.digits << bits | (kBins - 1 - first_bin - n), threshold.wanted - higher};
    sync_block();
    return smem.found;
  }

  // Calls write(index, position) for the keys that a complete threshold selects.
  template <class Write>
  RTC_FN void collect(Threshold threshold, Write write) const {
    constexpr int kThreadKeys = 8;
    constexpr i64 kHigher = i64(1) << 32, kEqual = 1;  // so that one sum counts both
    i64 earlier = 0;
#pragma unroll 1
    for (int start = 0; start < length; start += kThreadKeys * kThreads) {
      const int first = start + kThreadKeys * thread_index();
      const FourRanks loaded[] = {load(first), load(first + 4)};
      const auto kind = [&](int n) {
        const u32 rank = loaded[n / 4][n % 4];
        return first + n >= length || rank < threshold.digits ? 0 : rank > threshold.digits ? kHigher : kEqual;
      };
      i64 own = 0;
#pragma unroll
      for (int n = 0; n < kThreadKeys; ++n) own += kind(n);
      const Sums sums = prefix_sum(own);
      i64 before = earlier + sums.before;
      earlier += sums.total;
#pragma unroll
      for (int n = 0; n < kThreadKeys; before += kind(n++)) {
        const u32 higher = before >> 32, equal = before;
        if (kind(n) == kHigher || (kind(n) == kEqual && equal < threshold.wanted))
          write(higher + min(equal, threshold.wanted), first + n);
      }
    }
  }
};

RTC_KERNEL(top_keys, TopKeysParams, kWarps) {
  pdl_wait_and_launch_dependents();
  const SeqSlice token = describe_token(p.ranks, block_index());
  const int length = sequences_overlap(p.ranks.batch) ? 0 : token.keys.end, topk = p.ranks.topk;
  const TokenPlace place(p.ranks.batch, token.q_row);
  const auto store = [&](int index, int position) { write(at(p.out, place.row, place.index, index), position); };
  const auto store_first_keys = [&](int count) {
    for (int index = thread_index(); index < topk; index += kThreads) store(index, index < count ? index : -1);
  };
  if (length <= topk) return store_first_keys(length);

  Shared& smem = *reinterpret_cast<Shared*>(shared_memory());
  const Selection selection = {smem, row_of_ranks(p.ranks, block_index()), length};
  Threshold threshold = {0, u32(topk)};
#pragma unroll 1
  for (int known = 0; known < 32; known += kDigitBits) {
    const int bits = min(kDigitBits, 32 - known);
    selection.count_digits(threshold.digits, 32 - known - bits, bits);
    if (known == 0 && smem.histogram[kBins - 1 - kBadPage]) return store_first_keys(0);  // -inf has a higher digit
    threshold = selection.narrow(threshold, bits);
  }
  selection.collect(threshold, store);
}

}  // namespace rtc
