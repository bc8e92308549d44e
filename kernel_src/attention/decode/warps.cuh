// How the warps of paged_decode.cu divide its shared memory and its work.
#pragma once
#include "attention/decode/kv_reader.cuh"
#include "attention/merge.cuh"
#include "generated/spec.cuh"

namespace rtc {

using Stage = KvStage<kKvDtype, kTileKeys, kHeadDim, kValueDim>;

union WarpMemory {
  Stage ring[kStages];
  struct {
    alignas(16) float out[kQueryRows][Stage::V::kFragments * 16 + 4];  // + 4 spreads rows over banks
    Denominator denominators[kQueryRows];

    RTC_FN State state(u32 row, u32 channel) const {
      return {reinterpret_cast<const Quad&>(out[row][channel]), denominators[row]};
    }
  } result;
};
static_assert(sizeof(WarpMemory) * kWarps == kSharedBytes);

// The query rows of one warp. Heads vary fastest, then tokens.
struct Column {
  int kv_head, first_row;
  Range pacers;  // the warps of this block that have the same share, unless they are joined

  RTC_FN Column(const DecodeParams& p, int index)
      : kv_head(index / p.row_tiles), first_row(index % p.row_tiles * kQueryRows),
        pacers{max(warp_in_block() - index, 0), min(warp_in_block() - index + int(p.columns), kWarps)} {}

  RTC_FN int rows(int tokens) const { return clamp(tokens * kGqaRatio - first_row, 0, kQueryRows); }
  RTC_FN int token(u32 row) const { return (first_row + row) / kGqaRatio; }
  RTC_FN int head(u32 row) const { return kv_head * kGqaRatio + (first_row + row) % kGqaRatio; }
};

// The warps that have one share and one column: one alone, a whole block, or an even number that divides it.
struct Crew {
  const Divisor& size;
  int member = warp_in_block() % size;
  WarpMemory& own = reinterpret_cast<WarpMemory*>(shared_memory())[warp_in_block()];

  RTC_FN bool is_alone() const { return size.value == 1; }
  RTC_FN void meet() const { is_alone() ? sync_warp() : wait_at_named(1 + warp_in_block() - member, size.value); }

  RTC_FN Range own_part(Range keys) const {
    if (is_alone() || keys.is_empty()) return keys;  // torn cuts may even be reversed
    const int step = (ceil_div<u32>(keys.size(), kTileKeys) + size.value - 1) / size * kTileKeys;
    const int begin = keys.begin + member * step;
    return {min(begin, keys.end), min(begin + step, keys.end)};
  }

  // Four channels of a row, once all members have finished.
  RTC_FN State result(u32 row, u32 channel) const {
    if (is_alone()) return own.result.state(row, channel);
    return size.value == kWarps ? joined<kWarps>(kWarps, row, channel) : joined<2>(size.value, row, channel);
  }

  template <int kAtOnce>
  RTC_FN State joined(int members, u32 row, u32 channel) const {
    Merger merger;
#pragma unroll 1
    for (int first = 0; first < members; first += kAtOnce) {
      State states[kAtOnce];
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) states[n] = (&own)[first + n - member].result.state(row, channel);
      merger.add(states);
    }
    return merger.result();
  }
};

}  // namespace rtc
