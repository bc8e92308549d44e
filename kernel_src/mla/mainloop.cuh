// What the two main loops of mla.cu have in common.
#pragma once
#include "mla/query_rows.cuh"

namespace rtc {

constexpr int kChannelWarps = 4;  // warps that have the same 16 query rows

using QueryTile = SharedTile<kDtype, kRows, kKeyWidth>;
using KeyTile = SharedTile<kDtype, kTileKeys, kLatentElements + (kKeepsBytes ? 64 : kRopeDim)>;

}  // namespace rtc
