// What one call of block attention does with a sequence. The lengths may hold anything, and are checked here.
#pragma once
#include "generated/ops/block_attention/launch.cuh"
#include "tile/tokens.cuh"

namespace rtc {

struct SeqState {
  enum Kind { idle, prompt, continued, faulty };

  Kind kind = idle;
  int past_len = 0;  // slots already filled, the prefix among them
  int count = 0;     // of new tokens

  RTC_FN SeqState(const BlockBatch& batch, int sequence, int tokens) {
    if (tokens == 0) return;
    const u64 given = load_integer(batch.seq_lens, sequence);
    u64 first = given - tokens;
    bool agrees = true;
    if (batch.prompt_lens.data) {
      const i64 prompt_len = load_integer(batch.prompt_lens, sequence);
      if (given == 0 && prompt_len == 0) return;
      first = given + batch.prefix;
      agrees = given == 0 ? prompt_len == tokens : prompt_len == 0;
    } else if (given == 0) {
      return;
    }
    const bool is_prompt = first == batch.prefix;
    const PhaseParams& phase = is_prompt ? batch.prompts : batch.continued;
    const bool fits = batch.prefix <= first && first <= phase.max_length && first + tokens <= phase.max_length &&
                      u32(tokens) <= phase.max_tokens;
    kind = !agrees || !fits ? faulty : is_prompt ? prompt : continued;
    past_len = int(first), count = tokens;
  }

  RTC_FN bool is_active() const { return kind == prompt || kind == continued; }
};

// Where a sequence starts in the unquantised copy of the new keys, which has room for a prefix before its new tokens.
RTC_FN int new_kv_start(const BlockBatch& batch, int sequence) {
  const TokensParams& tokens = batch.tokens;
  return (tokens.cu_seqlens.data ? first_token(tokens, sequence) : sequence * tokens.seq_len) + sequence * batch.prefix;
}

}  // namespace rtc
