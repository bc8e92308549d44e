// All that comes after attention in block attention. A warp takes one head of one token. It picks the attention
// that served the token, adds the token's own key if that was left out, and shifts, smooths and quantises.
#include "attention/merge.cuh"
#include "block_attention/rounding.cuh"
#include "block_attention/seq_state.cuh"
#include "generated/spec.cuh"
#include "tile/rows.cuh"

namespace rtc {

// The state of attention over a decoding token's own key.
struct OwnKey {
  Row value = {};
  float logit = -kInf;

  RTC_FN void find(const BlockOutputParams& p, const Token& token, const Step& step, u32 head) {
    const NewKey& key = p.new_key;
    const int row = fresh_start(p.steps, token.sequence) + p.steps.prefix;
    const auto fresh = [&](const Tensor& t) { return Row{at(t, row, head / key.gqa_ratio), 2, p.width, p.dtype}; };
    const Row q = row_of(key.q, token.row, token.column, head, p.width), k = fresh(key.k);
    float dot = 0;
    for (u32 first = 4 * lane(); first < p.width; first += kWarpValues) {
      const Quad products = q.load(first) * k.load(first);
      dot += products[0] + products[1] + products[2] + products[3];
    }
    value = fresh(key.v);
    logit = key.scale * warp_sum(dot);
    if (key.bias.data) logit += load_float(at(key.bias, token.sequence, head, 0, step.before), key.bias.dtype);
  }
};

RTC_KERNEL(block_output, BlockOutputParams, kWarps) {
  const u32 warp = warp_in_grid<kWarps>(), n = warp / p.heads, head = warp % p.heads;
  follow_previous_kernel();
  if (n >= p.steps.tokens.rows * p.steps.tokens.columns) return;

  const Token token = Token::number(n, p.steps.tokens);
  const bool can_differ = p.from_prompts.data || p.new_key.denominators.data;
  const Step step(p.steps, token.sequence, can_differ ? token.count : 0);
  const bool continues = step.kind == Step::continued, adds_key = continues && p.new_key.denominators.data;
  const Row from = row_of(p.from_prompts.data && !continues ? p.from_prompts : p.from_cache, token.row, token.column,
                          head, p.width);
  OwnKey own;
  if (adds_key) own.find(p, token, step, head);

  const HalfType type(p.dtype);
  const float scale = load_scale(p.scale);
  for (u32 first = 4 * lane(); first < p.width; first += kWarpValues) {
    Quad x = from.load(first);
    if (adds_key) {
      Merger merger;
      const auto cached = read<Denominator>(at(p.new_key.denominators, token.row, token.column, head));
      merger.add({State{x, cached}, State{own.value.load(first), Denominator::of_one_key(own.logit)}});
      x = type.rounded(merger.result().out);
    }
    if (p.shift.data) x = type.rounded(x + row_of(p.shift, 0, 0, head, p.width).load(first));
    if (p.smooth.data) x = type.rounded(x * row_of(p.smooth, 0, 0, head, p.width).load(first));
    Quad scaled[] = {x};
    apply_scale(scaled, scale, p.scaling, p.rounding);
    row_of(p.out, token.row, token.column, head, p.width).store(first, scaled[0]);
  }
}

}  // namespace rtc
