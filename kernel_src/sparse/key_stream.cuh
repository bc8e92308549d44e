// What both scoring kernels share: a warp streams its keys through shared memory, as in decode.
#pragma once
#include "attention/decode/kv_reader.cuh"
#include "generated/spec.cuh"
#include "sparse/score_rows.cuh"

namespace rtc {

struct Stage {
  using K = SharedTile<kKvDtype, kTileKeys, kHeadDim>;
  using KFill = K::Fill<kTileKeys, kKvDtype>;
  using VFill = NoValues;
  K k;
  float k_scale[kTileKeys];

  RTC_FN float scale(const PagedKv& cache, int row) const {
    return cache.k_token_scale.data ? k_scale[row] : load_scale(cache.k_scale);
  }
};

using Cursor = RangeCursor<kTileKeys, kAnyBlockSize>;
using Reader = KvReader<Stage, Cursor, true, false>;

// How many keys each of `parts` warps takes. Starting costs a warp as much as several tiles, so some may get none.
RTC_FN int keys_per_part(int length, u32 parts) {
  constexpr int kFewestTiles = 8;
  return max<int>(ceil_div<u32>(length, parts * kTileKeys), kFewestTiles) * kTileKeys;
}

// Twice max(0, x), for a dot product that still lacks the sign of its key's scale. It is one instruction.
RTC_FN float twice_relu(float dot, float sign) { return fmaf(dot, sign, fabsf(dot)); }

}  // namespace rtc
