// Everything that follows attention in block attention. A warp takes one head of one token. It picks the attention
// result that served the token, adds the token's own key if that was left out, and shifts, smooths and quantises.
#include "attention/merge.cuh"
#include "block_attention/rounding.cuh"
#include "block_attention/seq_state.cuh"
#include "generated/spec.cuh"
#include "tile/rows.cuh"

namespace rtc {

// The attention state of a decoding token over its own key alone.
struct OwnKey {
  Row value = {};
  float logit = -kInf;

  RTC_FN void find(const BlockOutputParams& p, const Token& token, const SeqState& seq, u32 head) {
    const NewKey& key = p.new_key;
    const int row = new_kv_start(p.batch, token.sequence) + p.batch.prefix;
    const auto new_kv = [&](const Tensor& t) { return Row{at(t, row, head / key.gqa_ratio), 2, p.width, p.dtype}; };
    const Row q = row_of(key.q, token.row, token.offset, head, p.width), k = new_kv(key.k);
    float dot = 0;
    for (u32 first = 4 * lane(); first < p.width; first += kWarpValues) {
      const Float4 products = q.load(first) * k.load(first);
      dot += products[0] + products[1] + products[2] + products[3];
    }
    value = new_kv(key.v);
    logit = key.scale * warp_sum(dot);
    if (key.bias.data) logit += load_float(at(key.bias, token.sequence, head, 0, seq.past_len), key.bias.dtype);
  }
};

RTC_KERNEL(block_output, BlockOutputParams, kWarps) {
  const u32 warp = warp_in_grid<kWarps>(), n = warp / p.heads, head = warp % p.heads;
  pdl_wait_and_launch_dependents();
  if (n >= p.batch.tokens.rows * p.batch.tokens.seq_len) return;

  const Token token = Token::number(n, p.batch.tokens);
  const bool can_differ = p.from_prompts.data || p.new_key.denominators.data;
  const SeqState seq(p.batch, token.sequence, can_differ ? token.count : 0);
  const bool continues = seq.kind == SeqState::continued, adds_key = continues && p.new_key.denominators.data;
  const Row from = row_of(p.from_prompts.data && !continues ? p.from_prompts : p.from_cache, token.row, token.offset,
                          head, p.width);
  OwnKey own;
  if (adds_key) own.find(p, token, seq, head);

  const HalfType type(p.dtype);
  const float scale = load_scale(p.scale);
  for (u32 first = 4 * lane(); first < p.width; first += kWarpValues) {
    Float4 x = from.load(first);
    if (adds_key) {
      Merger merger;
      const auto cached = read<Denominator>(at(p.new_key.denominators, token.row, token.offset, head));
      merger.add({State{x, cached}, State{own.value.load(first), Denominator::of_one_key(own.logit)}});
      x = type.rounded(merger.result().out);
    }
    if (p.shift.data) x = type.rounded(x + row_of(p.shift, 0, 0, head, p.width).load(first));
    if (p.smooth.data) x = type.rounded(x * row_of(p.smooth, 0, 0, head, p.width).load(first));
    Float4 scaled[] = {x};
    apply_scale(scaled, scale, p.scaling, p.rounding);
    row_of(p.out, token.row, token.offset, head, p.width).store(first, scaled[0]);
  }
}

}  // namespace rtc
