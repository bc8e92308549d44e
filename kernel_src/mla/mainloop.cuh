// What the two kinds of slice in the warp-level kernel have in common.
#pragma once
#include "mla/query_rows.cuh"

namespace rtc {

constexpr int kSlices = 4;  // warps that have the same 16 query rows

using QueryTile = SharedTile<kDtype, kRows, kKeyWidth>;
using KeyTile = SharedTile<kDtype, kTileKeys, kLatentUnits + (kKeepsBytes ? 64 : kRopeDim)>;

}  // namespace rtc
