// A warp's main loop over tiles of 16-bit keys. It has a quarter of the channels, both of the queries and of the
// output. The four warps of a row add up their partial scores in shared memory, and each computes the same softmax.
#pragma once
#include "mla/mainloop.cuh"

namespace rtc {

struct Mainloop16Bit {
  static constexpr int kSteps = (kKeyWidth + 15) / 16, kOwnSteps = (kSteps + kChannelWarps - 1) / kChannelWarps;
  static constexpr int kBlocks = (kValueDim - 1) / (16 * kChannelWarps) + 1;
  static constexpr int kScoreVectors = kKeyBlocks * WideMma::kValues / 4;

  union Memory {
    Float4 score_parts[kWarps][kScoreVectors][kLanes];
    WideMma::Scratch scratch[kWarps];
  };

  Memory& smem;
  int warp = warp_in_block(), channel_warp = warp % kChannelWarps;
  QueryRows<kDtype, kKeyBlocks> rows;
  WideMma::B q[kOwnSteps];
  WideMma::C acc_o[kBlocks] = {};

  RTC_FN Mainloop16Bit(const MlaParams& p, const HeadTile& head_tile, const Split& split, Memory& smem)
      : smem(smem), rows(p, head_tile, split, warp / kChannelWarps * 16) {}

  // Calls visit(n, byte) for this warp's steps along a key. The four warps take them round-robin.
  template <class Visit>
  RTC_FN void for_each_step(Visit visit) const {
#pragma unroll
    for (int n = 0; n < kOwnSteps; ++n)
      if ((n + 1) * kChannelWarps <= kSteps || n * kChannelWarps + channel_warp < kSteps)
        visit(n, 32 * (n * kChannelWarps + channel_warp));
  }

  RTC_FN void load_queries(const QueryTile& queries) {
    for_each_step([&](int n, int byte) { q[n] = WideMma::load_b(queries, rows.first_row, byte); });
  }

  RTC_FN void reduce_scores(Float4* scores) const {
#pragma unroll
    for (int n = 0; n < kScoreVectors; ++n) smem.score_parts[warp][n][lane()] = scores[n];
    sync_block();
#pragma unroll
    for (int n = 0; n < kScoreVectors; ++n) {
      const auto part = [&](int of_warp) { return smem.score_parts[warp - channel_warp + of_warp][n][lane()]; };
      const Float4 a = part(0), b = part(1), c = part(2), d = part(3);
#pragma unroll
      for (int i = 0; i < 4; ++i) scores[n][i] = (a[i] + b[i]) + (c[i] + d[i]);
    }
  }

  RTC_FN void attend(const KeyTile& keys, const TileMeta& meta, int first_key) {
    alignas(16) WideMma::C s[kKeyBlocks] = {};
    for_each_step([&](int n, int byte) {
#pragma unroll
      for (int b = 0; b < kKeyBlocks; ++b) WideMma::accumulate<kDtype>(s[b], WideMma::load(keys, 16 * b, byte), q[n]);
    });
    reduce_scores(reinterpret_cast<Float4*>(s));

    WideMma::B probs[kKeyBlocks];
    const u32 invalid_keys = meta.invalid_keys(lane() % kTileKeys);
    rows.exp_scores(s, first_key, invalid_keys, [&](int b, const WideMma::B& block) { probs[b] = block; }).apply(acc_o);
#pragma unroll
    for (int b = 0; b < kKeyBlocks; ++b)
#pragma unroll
      for (int f = 0; f < kBlocks; ++f) {
        const WideMma::A values = WideMma::load_transposed(keys, 16 * b, 32 * (channel_warp * kBlocks + f));
        WideMma::accumulate<kDtype>(acc_o[f], values, probs[b]);
      }
  }

  RTC_FN void finish() {
    sync_block();  // the scratch overlays the scores
    const Destination to(rows.p, rows.split);
    const Epilogue epilogue = to.epilogue(rows.head_tile, rows.first_row, rows.finish(channel_warp == 0));
    const int first_channel = 16 * kBlocks * channel_warp;
    if (first_channel < kValueDim)
      epilogue.store<kDtype, kBlocks>(acc_o, first_channel, kValueDim, to.out.dtype, smem.scratch[warp]);
  }
};

}  // namespace rtc
