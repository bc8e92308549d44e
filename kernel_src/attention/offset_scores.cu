// Each query row's scaled score for its sequence's key offset (ops/kv_cache/offsets.py). A warp takes one row.
#include "generated/ops/attention/offset_scores.cuh"
#include "generated/spec.cuh"
#include "tile/rows.cuh"
#include "tile/tokens.cuh"

namespace rtc {

RTC_KERNEL(offset_scores, OffsetScoresParams, kWarps) {
  const u32 warp = warp_in_grid<kWarps>(), number = warp / p.heads, head = warp % p.heads;
  pdl_wait_and_launch_dependents();
  if (number >= p.tokens.rows * p.tokens.seq_len) return;
  const Token token = Token::number(number, p.tokens);
  const CacheLocation first_key = token.has_sequence() ? locate(p.table, token.sequence, 0) : CacheLocation{};
  float score = 0;
  if (first_key.exists) {
    const u32 kv_head = head / p.gqa_ratio;
    const Row q = row_of(p.q, token.row, token.offset, head, p.width);
    const Row offset = row_of(p.offsets, first_key.page, 0, kv_head, p.width);
    score = warp_dot(q, offset) * load_scale(p.q_scale, token.sequence, kv_head) *
            load_scale(p.q_token_scale, token.row, token.offset, head) * p.scale;
  }
  if (lane() == 0) write(at(p.scores, token.row, token.offset, head), score);
}

}  // namespace rtc
