// A warp's main loop over tiles whose latent part stays 8-bit, and is widened to fp16 in registers. The widening leaves
// no time for redundant work. So each of the four warps computes the scores and probabilities of 16 of a tile's keys,
// and then P V for a quarter of the channels over all of the keys.
//
// Operand loads move 16-bit elements, so a step of 32 channels comes out as its even ones and its odd ones. The queries
// and the accumulators are laid out to match.
#pragma once
#include "mla/mainloop.cuh"

namespace rtc {

// The block's four warps, as the team of one softmax. Every call is a block barrier.
struct BlockTeam {
  Float4 (&slots)[2][16];
  int parity = 0;

  RTC_FN Float4 gather(float x, int c) {
    Float4& slot = slots[parity ^= 1][WideMma::col(c)];
    slot[warp_in_block()] = x;
    sync_block();
    return slot;
  }

  RTC_FN float max(float x, int c) {
    const Float4 all = gather(warp_max(x, WideMma::kReduceMask), c);
    return fmaxf(fmaxf(all[0], all[1]), fmaxf(all[2], all[3]));
  }

  RTC_FN float sum(float x, int c) {
    const Float4 all = gather(warp_sum(x, WideMma::kReduceMask), c);
    return (all[0] + all[1]) + (all[2] + all[3]);
  }

  RTC_FN bool any(bool condition) {
    const Float4 all = gather(warp_any(condition), 0);
    return all[0] + all[1] + all[2] + all[3] > 0;
  }

  static RTC_FN void sync() { sync_block(); }
};

struct Mainloop8Bit {
  static constexpr int kSteps = (kLatentDim + 31) / 32, kOwnSteps = (kSteps + kChannelWarps - 1) / kChannelWarps;
  static constexpr int kRopeSteps = (kRopeDim + 15) / 16;
  using Operand = Vector<u32, sizeof(WideMma::B) / 4>;

  struct Memory {
    Operand q[kSteps][2][kLanes];
    Float4 team_slots[2][16];
  };

  Memory& smem;
  int warp = warp_in_block();
  QueryRows<Dtype::fp16, 1, BlockTeam> rows;
  Factors q_factor;  // real query = q * q_factor
  WideMma::B q_rope[kRopeSteps ? kRopeSteps : 1];
  WideMma::C acc_o[2 * kOwnSteps] = {};

  RTC_FN Mainloop8Bit(const MlaParams& p, const HeadTile& head_tile, const Split& split, Memory& smem)
      : smem(smem), rows(p, head_tile, split, 0, BlockTeam{smem.team_slots}) {}

  RTC_FN int first_channel(int own_step) const { return 32 * (warp * kOwnSteps + own_step); }

  RTC_FN void load_queries(const QueryTile& queries) {
#pragma unroll
    for (int step = 0; step < kRopeSteps; ++step)
      q_rope[step] = WideMma::load_b(queries, 0, 2 * kLatentDim + 32 * step);

    WideMma::C wide[2 * kOwnSteps];
#pragma unroll
    for (int n = 0; n < kOwnSteps * WideMma::kValues; ++n) {
      const int step = n / WideMma::kValues, i = n % WideMma::kValues;
      const int channel = first_channel(step) + 2 * WideMma::row(i);
      const u32 pair = read<u32>(queries.at(WideMma::col(WideMma::lane_col(i)), 2 * channel));
      wide[2 * step].v[i] = half_to_float<kDtype>(pair);
      wide[2 * step + 1].v[i] = half_to_float<kDtype>(pair >> 16);
    }
    Factors amax = {}, inverse;
    update(wide, [&](float x, int c, int) { return amax[c] = fmaxf(amax[c], finite_abs(x)), x; });
#pragma unroll
    for (int c = 0; c < kCols; ++c) {
      const int shift = fp16_shift(rows.softmax.team.max(amax[c], c));
      q_factor[c] = power_of_two(shift), inverse[c] = power_of_two(-shift);
    }
    update(wide, [&](float x, int c, int) { return x * inverse[c]; });
#pragma unroll
    for (int n = 0; n < 2 * kOwnSteps; ++n)
      smem.q[warp * kOwnSteps + n / 2][n % 2][lane()] = bit_cast<Operand>(WideMma::to_b<Dtype::fp16>(wide[n]));
  }

  RTC_FN WideMma::C gemm_qk(const KeyTile& keys) const {
    WideMma::C parts[5] = {};  // separate, so that no MMA waits for the one before; the last is the rope part's
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      widen_operand<kKvDtype>(WideMma::load(keys, 16 * warp, 32 * step), [&](int odd, const WideMma::A& k) {
        const auto q = bit_cast<WideMma::B>(Operand(smem.q[step][odd][lane()]));
        WideMma::accumulate<Dtype::fp16>(parts[step % 2 * 2 + odd], k, q);
      });
#pragma unroll
    for (int step = 0; step < kRopeSteps; ++step)
      WideMma::accumulate<kDtype>(parts[4], WideMma::load(keys, 16 * warp, kLatentDim + 32 * step), q_rope[step]);
    finish_products(parts);
#pragma unroll
    for (int i = 0; i < WideMma::kValues; ++i) {
      const float latent = (parts[0].v[i] + parts[1].v[i]) + (parts[2].v[i] + parts[3].v[i]);
      parts[4].v[i] += latent * q_factor[WideMma::lane_col(i)];
    }
    return parts[4];
  }

  // A warp leaves its probabilities in the last slab of its own keys, which is not part of V.
  static RTC_FN Operand& probs_of(KeyTile& keys, int block) {
    return reinterpret_cast<Operand*>(keys.at(16 * block, kLatentDim))[lane()];
  }

  RTC_FN void attend(KeyTile& keys, const TileMeta& meta, int first_key) {
    WideMma::C s[1] = {gemm_qk(keys)};
    sync_warp();
    const auto keep_probs = [&](int, const WideMma::B& probs) { probs_of(keys, warp) = bit_cast<Operand>(probs); };
    const auto rescale =
        rows.exp_scores(s, first_key + 16 * warp, meta.invalid_keys(16 * warp + lane() % 16), keep_probs);
    rescale.apply(acc_o);
#pragma unroll
    for (int b = 0; b < kChannelWarps; ++b) {
      const auto probs = bit_cast<WideMma::B>(Operand(probs_of(keys, b)));
#pragma unroll
      for (int step = 0; step < kOwnSteps; ++step) {
        const WideMma::A bytes = WideMma::load_transposed(keys, 16 * b, first_channel(step));
        widen_operand<kKvDtype>(bytes, [&](int odd, const WideMma::A& values) {
          WideMma::accumulate<Dtype::fp16>(acc_o[2 * step + odd], values, probs);
        });
      }
      finish_products(acc_o);
    }
  }

  RTC_FN void finish() {
    const Destination to(rows.p, rows.split);
    const Epilogue epilogue = to.epilogue(rows.head_tile, 0, rows.finish(warp == 0));
#pragma unroll
    for (int n = 0; n < kOwnSteps * WideMma::kValues; n += 2) {
      const int step = n / WideMma::kValues, i = n % WideMma::kValues, c = WideMma::lane_col(i);
      const int channel = first_channel(step) + 2 * WideMma::row(i);
      const float *even = acc_o[2 * step].v + i, *odd = acc_o[2 * step + 1].v + i;
      const float factor = epilogue.factor[c];
      const Float4 x = {{even[0] * factor, odd[0] * factor, even[1] * factor, odd[1] * factor}};
      if (!epilogue.exists[c]) continue;
      if (to.out.dtype == Dtype::fp32) write(epilogue.to[c] + 4 * channel, x);
      else write(epilogue.to[c] + 2 * channel, Vector<u32, 2>{{pack<kDtype>(x[0], x[1]), pack<kDtype>(x[2], x[3])}});
    }
  }
};

}  // namespace rtc
