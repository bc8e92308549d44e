// Everything that precedes attention in block attention, in one launch. There are three groups of threads. The first
// takes 16 channels of a head of qkv through its scale, bias and RoPE, to q or the cache. The second copies the prefix
// of each prompt, and the third writes the lengths that attention reads. A decode step waits for two rounds of loads:
// qkv and the length, then the angles and the page.
//
// Most of a decode step's time here would go to instruction cache misses, so a small call warms the cache before the
// PDL wait. The decode kernel takes as long to start, so it is launched at once and fits on the same SM: a warp
// scheduler holds two of these warps of 88 registers beside two of plain decode's 168.
//
// To find scales per token or per prompt the kernel runs twice, and the first run only measures.
#include "block_attention/angles.cuh"
#include "block_attention/seq_state.cuh"
#include "generated/spec.cuh"
#include "tile/rows.cuh"

namespace rtc {

// The slot that one head of keys or values of one token goes to, and its scale.
struct KvDestination {
  const BlockInputParams& p;
  const BlockSide& side;
  int sequence, kv_head, head, slot;
  int new_kv_slot;  // counts from the sequence's prefix, and leaves out the tokens of earlier calls
  bool is_prompt;
  float scale;
  CacheLocation location;

  // `kv_head` counts the heads of K and then those of V.
  RTC_FN KvDestination(const BlockInputParams& p, const SeqState& seq, int sequence, u32 kv_head, int slot,
                       int new_kv_slot)
      : p(p), side(p.sides[kv_head >= p.kv_heads]), sequence(sequence), kv_head(kv_head),
        head(kv_head < p.kv_heads ? kv_head : kv_head - p.kv_heads), slot(slot), new_kv_slot(new_kv_slot),
        is_prompt(seq.kind == SeqState::prompt), scale(load_scale(side.scale, sequence, head)),
        location(locate(p.table, sequence, slot)) {}

  RTC_FN int new_kv_row() const { return new_kv_start(p.batch, sequence) + new_kv_slot; }

  RTC_FN void measure(const HeadVec& x, u32 vec) const {
    if (p.finds == FoundScales::per_token) write(at(p.amaxes, new_kv_row(), kv_head, vec), x.amax());
    else if (is_prompt) atomic_max_positive(at(p.amaxes, sequence, kv_head), x.amax());
  }

  RTC_FN void find_token_scale(bool publishes) {
    float amax = 0;
#pragma unroll 4
    for (u32 vec = 0; vec < p.vecs_per_head.value; ++vec)
      amax = fmaxf(amax, read<float>(at(p.amaxes, new_kv_row(), kv_head, vec)));
    scale = scale_for(amax, p.largest);
    if (publishes && location.exists) write(at(side.dequant_scale, location.page, location.offset, head), scale);
  }

  RTC_FN void find_prompt_scale(bool publishes) {
    const float found = scale_for(read<float>(at(p.amaxes, sequence, kv_head)), p.largest);
    scale = p.scaling == Scaling::divide ? found : 1 / found;
    if (!publishes) return;
    write(at(side.dequant_scale, sequence, head), found);
    write(at(side.scale, sequence, head), scale);
  }

  RTC_FN void store(HeadVec x, const VecOffsets& offsets, HalfType type, bool is_warmup) {
    const bool is_first_vec = offsets.first[0] == 0;
    if (p.finds == FoundScales::per_token) find_token_scale(is_first_vec);
    else if (p.finds == FoundScales::per_prompt && is_prompt) find_prompt_scale(is_first_vec && slot == 0);
    if (side.new_kv.data && !is_warmup) x.store(at(side.new_kv, new_kv_row(), head), offsets, type);
    if (!location.exists) return;
    char* const row = is_warmup ? nullptr : at(side.cache, location.page, location.offset, head);
    if (size_of(side.cache.dtype) != 1) return x.store(row, offsets, type);
    const Rounding& rounding = (is_prompt ? p.batch.prompts : p.batch.continued).rounding;
    apply_scale(x.vec4s, scale, p.scaling, rounding);
    x.store_bytes(row, offsets, side.cache.dtype);
  }
};

// A `HeadVec` of qkv with its scale and bias.
struct QkvChannels {
  RawHeadVec values, bias;

  RTC_FN QkvChannels(const BlockInputParams& p, const char* row, u32 head, const VecOffsets& offsets) {
    values.load(row, offsets, p.qkv_scale.data);
    if (p.bias.data) bias.load(at(p.bias, head), offsets, false);
  }

  // The scale is loaded late, which saves 16 registers.
  RTC_FN HeadVec real(const BlockInputParams& p, u32 head, const VecOffsets& offsets, HalfType type) const {
    RawHeadVec scale;
    if (p.qkv_scale.data) scale.load(at(p.qkv_scale, head), offsets, true);
    const HeadVec x = p.qkv_scale.data
                          ? HeadVec::of([&](int n) { return type.rounded(values.integers(n) * scale.floats(n)); })
                          : HeadVec::of([&](int n) { return values.halves(n, type); });
    return p.bias.data ? HeadVec::of([&](int n) { return type.rounded(x.vec4s[n] + bias.halves(n, type)); }) : x;
  }
};

RTC_FN void move_token(const BlockInputParams& p, u32 thread, HalfType type, bool is_warmup) {
  const u32 head_row = thread / p.vecs_per_head, n = head_row / p.heads, head = head_row % p.heads;
  const VecOffsets offsets(thread % p.vecs_per_head, p.rope.pairs, p.width);
  const Token token = Token::number(n, p.batch.tokens);
  const bool is_query = head < p.q_heads;
  if (p.only_measures && is_query) return;
  char* const source = at(p.qkv, token.row, token.offset, head);
  const QkvChannels projection(p, source, head, offsets);

  const SeqState seq(p.batch, token.sequence, token.count);
  char* const query = is_warmup ? nullptr : at(p.q, token.row, token.offset, is_query ? head : 0);
  if (!seq.is_active()) {
    if (is_query) HeadVec{}.store(query, offsets, type);
    return;
  }

  const int slot = seq.past_len + token.index, position = slot - p.batch.prefix;
  const bool rotates = offsets.are_rotated && head < p.q_heads + p.kv_heads,
             continues = seq.kind == SeqState::continued;
  Angles angles;
  if (rotates && continues && p.rope.frequency_ratio) angles.compute(p.rope, offsets, position);
  else if (rotates) angles.load(p.rope, offsets, token.sequence, position, 0);
  KvDestination destination(p, seq, token.sequence, is_query ? 0 : head - p.q_heads, slot,
                            p.batch.prefix + token.index);

  const HeadVec unrotated = projection.real(p, head, offsets, type);
  HeadVec x = unrotated;
  if (rotates) {
    x = p.rope.interleaved ? angles.rotated<true>(unrotated) : angles.rotated<false>(unrotated);
    if (continues && p.rope.second_column) {
      angles.load(p.rope, offsets, token.sequence, position, p.rope.second_column);
      const HeadVec second = angles.rotated<false>(unrotated);
      x.vec4s[2] = second.vec4s[2], x.vec4s[3] = second.vec4s[3];
    }
    x = HeadVec::of([&](int n) { return type.rounded(x.vec4s[n]); });
  }

  if (p.only_measures) return destination.measure(x, thread % p.vecs_per_head);
  char* const update = is_warmup ? nullptr : source;
  if (p.updates_qkv && continues) unrotated.store(update, offsets, type);
  else if (p.updates_qkv) x.store(update, offsets, type);
  if (is_query) x.store(query, offsets, type);
  else destination.store(x, offsets, type, is_warmup);
}

RTC_FN void move_prefix(const BlockInputParams& p, u32 thread) {
  const u32 head_row = thread / p.vecs_per_head, n = head_row / (2 * p.kv_heads);
  const u32 sequence = n / p.batch.prefix, slot = n % p.batch.prefix;
  const SeqState seq(p.batch, sequence, count_tokens(p.batch.tokens, sequence));
  if (seq.kind != SeqState::prompt) return;

  const VecOffsets offsets(thread % p.vecs_per_head, 0, p.width);
  KvDestination destination(p, seq, sequence, head_row % (2 * p.kv_heads), slot, slot);
  RawHeadVec values;
  values.load(at(destination.side.prefix, sequence, slot, destination.head), offsets, false);
  const HalfType type(p.dtype);
  const HeadVec x = HeadVec::of([&](int n) { return values.halves(n, type); });
  if (p.only_measures) destination.measure(x, thread % p.vecs_per_head);
  else destination.store(x, offsets, type, false);
}

// Attention answers a length of 0 with zeros, and a negative one with NaN.
RTC_FN void write_lengths(const BlockInputParams& p, u32 sequence) {
  const SeqState seq(p.batch, sequence, count_tokens(p.batch.tokens, sequence));
  const auto put = [&](char* lengths, u32 index, int value) { write(lengths + index * sizeof(i32), value); };
  const int length = seq.is_active() ? seq.past_len + seq.count : seq.kind == SeqState::idle ? 0 : -1;
  const bool is_apart = p.new_kv_lens && seq.kind == SeqState::prompt, continues = seq.kind == SeqState::continued;
  put(p.cache_lens, sequence, is_apart ? 0 : length - (continues && p.hides_new_key));
  if (!p.new_kv_lens) return;
  put(p.new_kv_lens, sequence, continues ? 0 : length);
  put(p.new_kv_starts, sequence + 1, new_kv_start(p.batch, sequence + 1));
  if (sequence == 0) put(p.new_kv_starts, 0, new_kv_start(p.batch, 0));
}

RTC_KERNEL_MAXNREG(block_input, BlockInputParams, kWarps, 88) {
  u32 thread = warp_in_grid<kWarps>() * kLanes + lane();
  pdl_launch_dependents();
  warm_icache_then_pdl_wait(p.warms_icache, [&](bool is_warmup) __attribute__((always_inline)) {
    if (thread >= p.token_threads) return;
    // With a constant type, each conversion is one instruction.
    if (p.dtype == Dtype::bf16) move_token(p, thread, HalfType(Dtype::bf16), is_warmup);
    else move_token(p, thread, HalfType(Dtype::fp16), is_warmup);
  });
  if (thread < p.token_threads) return;
  thread -= p.token_threads;
  if (thread < p.prefix_threads) return move_prefix(p, thread);
  thread -= p.prefix_threads;
  if (thread < p.length_threads) write_lengths(p, thread);
}

}  // namespace rtc
