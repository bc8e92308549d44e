// A warp's part in attention over tiles of 16-bit keys. It has a slice of the channels, of the queries as of the
// sums. The four warps of a row add up their parts of the scores in shared memory, and each takes the same softmax.
#pragma once
#include "mla/mainloop.cuh"

namespace rtc {

struct HalfSlice {
  static constexpr int kSteps = (kKeyWidth + 15) / 16, kOwnSteps = (kSteps + kSlices - 1) / kSlices;
  static constexpr int kBlocks = (kValueDim - 1) / (16 * kSlices) + 1;
  static constexpr int kScoreQuads = kKeyBlocks * WideMma::kValues / 4;

  union Memory {
    Quad score_parts[kWarps][kScoreQuads][kLanes];
    WideMma::Scratch scratch[kWarps];
  };

  Memory& smem;
  int warp = warp_in_block(), slice = warp % kSlices;
  QueryRows<kDtype, kKeyBlocks> rows;
  WideMma::B q[kOwnSteps];
  WideMma::C sums[kBlocks] = {};

  RTC_FN HalfSlice(const Mla& p, const Column& column, const Piece& piece, Memory& smem)
      : smem(smem), rows(p, column, piece, warp / kSlices * 16) {}

  // Calls visit(n, byte) for this warp's steps along a key. The slices take them in turn.
  template <class Visit>
  RTC_FN void for_each_step(Visit visit) const {
#pragma unroll
    for (int n = 0; n < kOwnSteps; ++n)
      if ((n + 1) * kSlices <= kSteps || n * kSlices + slice < kSteps) visit(n, 32 * (n * kSlices + slice));
  }

  RTC_FN void take_queries(const QueryTile& queries) {
    for_each_step([&](int n, int byte) { q[n] = WideMma::load_b(queries, rows.first_row, byte); });
  }

  RTC_FN void add_up_slices(Quad* scores) const {
#pragma unroll
    for (int n = 0; n < kScoreQuads; ++n) smem.score_parts[warp][n][lane()] = scores[n];
    sync_block();
#pragma unroll
    for (int n = 0; n < kScoreQuads; ++n) {
      const auto part = [&](int of_slice) { return smem.score_parts[warp - slice + of_slice][n][lane()]; };
      const Quad a = part(0), b = part(1), c = part(2), d = part(3);
#pragma unroll
      for (int i = 0; i < 4; ++i) scores[n][i] = (a[i] + b[i]) + (c[i] + d[i]);
    }
  }

  RTC_FN void attend(const KeyTile& keys, const TileNotes& notes, int first_key) {
    alignas(16) WideMma::C s[kKeyBlocks] = {};
    for_each_step([&](int n, int byte) {
#pragma unroll
      for (int b = 0; b < kKeyBlocks; ++b) WideMma::accumulate<kDtype>(s[b], WideMma::load(keys, 16 * b, byte), q[n]);
    });
    add_up_slices(reinterpret_cast<Quad*>(s));

    WideMma::B weights[kKeyBlocks];
    const u32 unlisted = notes.unlisted(lane() % kTileKeys);
    rows.weigh(s, first_key, unlisted, [&](int b, const WideMma::B& block) { weights[b] = block; }).apply(sums);
#pragma unroll
    for (int b = 0; b < kKeyBlocks; ++b)
#pragma unroll
      for (int f = 0; f < kBlocks; ++f) {
        const WideMma::A values = WideMma::load_transposed(keys, 16 * b, 32 * (slice * kBlocks + f));
        WideMma::accumulate<kDtype>(sums[f], values, weights[b]);
      }
  }

  RTC_FN void finish() {
    sync_block();  // the scratch takes the place of the scores
    const Destination to(rows.p, rows.piece);
    const ResultRows result = to.rows(rows.column, rows.first_row, rows.finish(slice == 0));
    const int first_channel = 16 * kBlocks * slice;
    if (first_channel < kValueDim)
      result.store<kDtype, kValueDim, kBlocks>(sums, first_channel, to.out.dtype, smem.scratch[warp]);
  }
};

}  // namespace rtc
