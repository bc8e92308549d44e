// How the warps of paged_decode.cu divide its shared memory and its work.
#pragma once
#include "attention/decode/kv_reader.cuh"
#include "attention/output.cuh"
#include "generated/ops/attention/decode.cuh"
#include "generated/spec.cuh"

namespace rtc {

using Stage = KvStage<kKvDtype, kTileKeys, kHeadDim, kValueDim>;

struct WarpTiles : Stage::Operands { Stage stages[kStages]; };

union WarpMemory {
  WarpTiles tiles;
  struct {
    alignas(16) float out[kQueryRows][Stage::V::kFragments * 16 + 4];  // + 4 avoids bank conflicts
    Denominator denominators[kQueryRows];

    RTC_FN State state(u32 row, u32 channel) const {
      return {reinterpret_cast<const Float4&>(out[row][channel]), denominators[row]};
    }
  } result;
};
static_assert(sizeof(WarpMemory) * kWarps == kSharedBytes);

// The packed-GQA M tile of one warp: (token, head) pairs that read one KV head. Heads vary fastest.
struct HeadTile {
  int kv_head, first_row;
  Range partition_warps;  // the warps of this block that have the same partition; unused with split-K

  RTC_FN HeadTile(const DecodeParams& p, int index)
      : kv_head(index / p.kv_head_tiles), first_row(index % p.kv_head_tiles * kQueryRows),
        partition_warps{max(warp_in_block() - index, 0), min(warp_in_block() - index + int(p.head_tiles), kWarps)} {}

  RTC_FN int rows(int tokens) const { return clamp(tokens * kGqaRatio - first_row, 0, kQueryRows); }
  RTC_FN int token(u32 row) const { return (first_row + row) / kGqaRatio; }
  RTC_FN int head(u32 row) const { return kv_head * kGqaRatio + (first_row + row) % kGqaRatio; }
};

// Split-K within a block: the warps that have the same partition and head tile, and divide its keys. They are a single
// warp, a whole block, or an even number of warps that divides the block.
struct SplitKWarps {
  const Divisor& size;
  int rank = warp_in_block() % size;
  WarpMemory& memory = reinterpret_cast<WarpMemory*>(shared_memory())[warp_in_block()];

  RTC_FN bool is_single_warp() const { return size.value == 1; }
  RTC_FN void sync() const {
    is_single_warp() ? sync_warp() : named_barrier_sync(1 + warp_in_block() - rank, size.value);
  }

  RTC_FN Range own_keys(Range keys) const {
    if (is_single_warp() || keys.is_empty()) return keys;  // torn boundaries may even give a reversed range
    const int warp_keys = (ceil_div<u32>(keys.size(), kTileKeys) + size.value - 1) / size * kTileKeys;
    const int begin = keys.begin + rank * warp_keys;
    return {min(begin, keys.end), min(begin + warp_keys, keys.end)};
  }

  // Four channels of a row of the merged result, once all the warps have finished.
  RTC_FN State result(u32 row, u32 channel) const {
    if (is_single_warp()) return memory.result.state(row, channel);
    return size.value == kWarps ? merged<kWarps>(kWarps, row, channel) : merged<2>(size.value, row, channel);
  }

  template <int kAtOnce>
  RTC_FN State merged(int warps, u32 row, u32 channel) const {
    Merger merger;
#pragma unroll 1
    for (int first = 0; first < warps; first += kAtOnce) {
      State states[kAtOnce];
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) states[n] = (&memory)[first + n - rank].result.state(row, channel);
      merger.add(states);
    }
    return merger.result();
  }
};

}  // namespace rtc
