// The epilogue for one warp's 16 query rows: normalises the accumulators, and stores the output and the LSE.
#pragma once
#include "attention/output.cuh"
#include "attention/softmax.cuh"
#include "attention/tile_scheduler.cuh"
#include "tile/row_store.cuh"

namespace rtc {

struct Epilogue : RowStore {
  Epilogue() = default;

  // With `has_row_sums`, every row of `row_sums` holds the divisor, which replaces the softmax's own sum.
  template <class Block>
  RTC_FN Epilogue(const Block& block, bool stores_lse, const WideMma::C& row_sums = {}, bool has_row_sums = false) {
    const Output& output = block.p.output;
    const WorkTile& work = block.work;
    State states[kCols];
#pragma unroll
    for (int c = 0; c < kCols; ++c) {
      const Denominator denominator = block.softmax.finish(c);
      const float inverse_sum = reciprocal_or_zero(has_row_sums ? row_sums.v[c * kAdjacentRows] : denominator.sum);
      states[c] = work.slice.faulty ? State::faulty() : State{{{inverse_sum * work.v_scale}}, denominator};
    }
    const auto row_of = [&](int c) { return TileRow(block.p.tiling, block.first_row + WideMma::col(c)); };
    if (output.sinks.data && work.split == 0 && !work.slice.faulty)
#pragma unroll
      for (int c = 0; c < kCols; ++c) states[c] = with_sink(output, work.first_head + row_of(c).head, states[c]);
#pragma unroll
    for (int c = 0; c < kCols; ++c) {
      exists[c] = row_of(c).token < u32(work.slice.tokens);
      to[c] = output.out.data + work.out + row_of(c).offset_in(output.out);
      factor[c] = states[c].out[0];
    }
    if (output.lse.data && stores_lse && WideMma::row(0) == 0)
#pragma unroll
      for (int c = 0; c < kCols; ++c)
        if (exists[c])
          store_lse(output.lse.data + work.lse + row_of(c).offset_in(output.lse), output.lse_form,
                    states[c].denominator);
  }
};

}  // namespace rtc
