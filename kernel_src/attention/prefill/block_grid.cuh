// The kernels that make a block mask give each of its blocks to one warp.
#pragma once
#include "generated/ops/attention/mask_summary.cuh"
#include "generated/ops/attention/visible_blocks.cuh"
#include "tile/tensor.cuh"

namespace rtc {

struct MaskBlock {
  int sequence, head, row, column;

  static RTC_FN MaskBlock number(u32 n, const BlockGrid& grid) {
    const u32 rows = n / grid.columns, heads = rows / grid.rows;
    return {int(heads / grid.heads), int(heads % grid.heads), int(rows % grid.rows), int(n % grid.columns)};
  }
};

}  // namespace rtc
