// Runs before the main kernel of the backward pass. A warp takes 16 query tokens of one head. It writes their
// statistics, clears their dQ, and works out each row's term of the gradients that need no scores.
#include "attention/backward/query_scratch.cuh"
#include "attention/denominator.cuh"
#include "generated/spec.cuh"

namespace rtc {

constexpr int kRowLanes = 8, kPassRows = kLanes / kRowLanes, kPasses = 16 / kPassRows;
constexpr float kCoarseLse = 1024;  // from here on, an fp32 LSE is too coarse for 16-bit probabilities

template <Dtype kType>
RTC_FN float row_products_of(const PrepareBackwardParams& p, const Tensor& result, const WarpQueries& queries,
                             int tokens) {
  float sums[kPasses] = {};
#pragma unroll 1
  for (int byte = lane() % kRowLanes * 16; byte < 2 * p.value_dim; byte += kRowLanes * 16)
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = min(pass * kPassRows + lane() / kRowLanes, tokens - 1);
      const auto load = [&](const Tensor& t) { return read<Vector<u32, 4>>(queries.in(p.batch, t, token) + byte); };
      const Vector<u32, 4> out = load(result), d_out = load(p.d_out);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        sums[pass] += half_to_float<kType>(out[i / 2] >> i % 2 * 16) * half_to_float<kType>(d_out[i / 2] >> i % 2 * 16);
    }
  float own = 0;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const float sum = shuffle(warp_sum(sums[pass], kRowLanes - 1), lane() % kPassRows * kRowLanes);
    if (lane() / kPassRows == pass && lane() < tokens) own = sum;
  }
  return own;
}

// <d_out, result> of the first `tokens`. Lane r gets that of token r, and the other lanes 0.
RTC_FN float row_products(const PrepareBackwardParams& p, const Tensor& result, const WarpQueries& queries,
                          int tokens) {
  if (tokens <= 0) return 0;
  return result.dtype == Dtype::bf16 ? row_products_of<Dtype::bf16>(p, result, queries, tokens)
                                     : row_products_of<Dtype::fp16>(p, result, queries, tokens);
}

// A row's LSE in log2 units, as the sum of two floats.
struct SplitLse {
  float high, rest = 0;
  float own_share = 1;  // of the denominator; it is less if the caller has merged this call's result with others

  RTC_FN SplitLse(const PrepareBackwardParams& p, const WarpQueries& queries) {
    const float lse = read<float>(queries.in(p.batch, p.lse, lane()));
    high = to_log2_units(lse);
    if (!p.own_denominators.data) return;
    const Denominator own = read<Denominator>(queries.in(p.batch, p.own_denominators, lane()));
    const bool is_merged = fabsf(own.lse() - lse) > 0x1p-21f * fmaxf(fabsf(lse), 8.0f);
    if (is_merged) own_share = own.sum * fast_exp2(own.row_max - high);
    else if (fabsf(lse) >= kCoarseLse && !own.is_empty()) high = own.row_max, rest = fast_log2(own.sum);
  }
};

RTC_KERNEL(prepare_backward, PrepareBackwardParams, kWarps) {
  pdl_wait_and_launch_dependents();
  const WarpQueries queries(p.batch, p.scratch, warp_in_grid<kWarps>());
  if (queries.tokens() <= 0) return;
  const SeqSlice slice = queries.tile.slice(p.batch);
  const ScratchBlock scratch(p.scratch, queries.head, queries.block);

  const float start = slice.faulty ? kNaN : 0;
  Float4* const dq = reinterpret_cast<Float4*>(scratch.dq());
  for (u32 n = lane(); n < p.scratch.channel_blocks * sizeof(DqFragment) / sizeof(Float4); n += kLanes)
    dq[n] = {{start, start, start, start}};

  const int active = min(slice.active_tokens - queries.first_token(), 16);
  float delta = start + row_products(p, p.out, queries, active);
  const float own_product = p.d_row_bias.data ? row_products(p, p.own_out, queries, active) : 0;
  if (lane() >= 16) return;

  float lse = kInf;
  if (lane() < queries.tokens()) {
    const SplitLse split(p, queries);
    const float d_lse = p.d_lse.data ? read<float>(queries.in(p.batch, p.d_lse, lane())) : 0;
    const float sink = p.sinks.data ? load_float(at(p.sinks, queries.head), p.sinks.dtype) : -kInf;
    delta -= d_lse;
    const float sink_weight = fast_exp2(min(to_log2_units(min(sink, kLargestFloat)) - split.high - split.rest, 0.0f));
    const float d_sink = sink == -kInf ? start : -sink_weight * delta;
    if (lane() < active && split.high != -kInf) lse = split.high;
    if (p.scratch.lse_rests) scratch.lse_rests()[lane()] = split.rest;
    if (p.d_sinks.data) write(queries.in(p.batch, p.d_sinks, lane()), d_sink);
    const float sum_of_d_scores = split.own_share * (own_product - delta) - d_sink;
    if (p.d_row_bias.data) write(queries.in(p.batch, p.d_row_bias, lane()), lse == kInf ? start : sum_of_d_scores);
  }
  scratch.stats()->lse[lane()] = lse;
  scratch.stats()->delta[lane()] = lse == kInf ? 0 : delta;
}

}  // namespace rtc
