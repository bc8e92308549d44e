// The exact top-k of each row of sortable scores, by radix selection. A block takes one token.
//
// Three passes over the row each find one digit of the k-th highest score, from a histogram of those that share the
// digits found so far. A fourth writes, in rising order, the positions of all higher scores and the first equal ones.
// No pass collects candidates, so clustered or equal scores can overflow nothing.
#include "generated/spec.cuh"
#include "sparse/score_rows.cuh"

namespace rtc {

constexpr int kThreads = kWarps * kLanes;
constexpr int kDigitBits = 11, kBins = 1 << kDigitBits, kThreadBins = kBins / kThreads;
using FourScores = Vector<u32, 4>;

// The leading digits of the k-th highest score, and how many of the scores that start with them are among the top k.
struct Threshold { u32 digits, wanted; };

struct Shared {
  u32 histogram[kBins];  // with the highest digit first
  u32 warp_sums[kWarps];
  Threshold found;
};
static_assert(sizeof(Shared) <= kSharedBytes);

struct Selection {
  Shared& smem;
  ScoreRow scores;
  int length;
  int own_warp = warp_in_block();

  struct Sums { u32 before, total; };

  // Over the block's threads.
  RTC_FN Sums prefix_sum(u32 x) const {
    const u32 in_warp = warp_prefix_sum(x);
    sync_block();
    if (lane() == kLanes - 1) smem.warp_sums[own_warp] = in_warp;
    sync_block();
    const u32 of_warps = warp_prefix_sum(lane() < kWarps ? smem.warp_sums[lane()] : 0);
    return {shuffle(of_warps, own_warp) - shuffle(in_warp, kLanes - 1) + in_warp - x, shuffle(of_warps, kLanes - 1)};
  }

  // Rows are padded to whole vectors.
  RTC_FN FourScores load(int first) const {
    return first < length ? read<FourScores>(scores.of_key(first)) : FourScores{};
  }

  // Counts the digit of `bits` bits that starts at bit `shift`, among the scores whose higher bits are `digits`.
  RTC_FN void count_digits(u32 digits, int shift, int bits) const {
    constexpr int kAtOnce = 8;
    for (int bin = thread_index(); bin < kBins; bin += kThreads) smem.histogram[bin] = 0;
    sync_block();
#pragma unroll 1
    for (int first = 4 * thread_index(); first < length; first += kAtOnce * 4 * kThreads) {
      FourScores loaded[kAtOnce];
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

  // Appends the digit in whose bin the wanted scores end.
  RTC_FN Threshold narrow(Threshold threshold, int bits) const {
    const int first_bin = thread_index() * kThreadBins;
    u32 counts[kThreadBins], sum = 0;
#pragma unroll
    for (int n = 0; n < kThreadBins; ++n) {
      counts[n] = smem.histogram[first_bin + n];
      sum += counts[n];
    }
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
    constexpr int kThreadKeys = 32;
    static_assert(kThreadKeys * kThreads < 1 << 16, "one sum counts the higher scores and the equal ones");
    u32 all_higher = 0, all_equal = 0;
#pragma unroll 1
    for (int start = 0; start < length; start += kThreadKeys * kThreads) {
      const int first = start + kThreadKeys * thread_index();
      u32 is_higher = 0, is_equal = 0;  // a bit per key
#pragma unroll
      for (int vector = 0; vector < kThreadKeys; vector += 4) {
        const FourScores loaded = load(first + vector);
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          if (loaded[n] > threshold.digits) is_higher |= 1u << (vector + n);
          if (loaded[n] == threshold.digits) is_equal |= 1u << (vector + n);
        }
      }
      const u32 exists = u32((u64(1) << clamp(length - first, 0, kThreadKeys)) - 1);
      const Sums sums = prefix_sum(count_bits(is_higher & exists) << 16 | count_bits(is_equal & exists));
      u32 higher = all_higher + (sums.before >> 16), equal = all_equal + (sums.before & 0xffff);
      all_higher += sums.total >> 16, all_equal += sums.total & 0xffff;
#pragma unroll 1
      for (u32 left = (is_higher | is_equal) & exists; left; left &= left - 1) {
        const int key = lowest_bit(left);
        const bool is_tie = is_equal >> key & 1;
        if (!is_tie || equal < threshold.wanted) write(higher + min(equal, threshold.wanted), first + key);
        if (is_tie) ++equal; else ++higher;
      }
    }
  }
};

RTC_KERNEL_MAXNREG(top_keys, TopKeysParams, kWarps, 64) {
  pdl_wait_and_launch_dependents();
  const SeqSlice token = describe_token(p.scores, block_index());
  const int length = sequences_overlap(p.scores.batch) ? 0 : token.keys.end, topk = p.scores.topk;
  const TokenPlace place(p.scores.batch, token.q_row);
  const auto store = [&](int index, int position) { write(at(p.out, place.row, place.index, index), position); };
  const auto store_first_keys = [&](int count) {
    for (int index = thread_index(); index < topk; index += kThreads) store(index, index < count ? index : -1);
  };
  if (length <= topk) return store_first_keys(length);

  Shared& smem = *reinterpret_cast<Shared*>(shared_memory());
  const Selection selection = {smem, {p.scores, int(block_index())}, length};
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
