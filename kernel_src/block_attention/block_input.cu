// All that comes before attention in block attention, in one launch. Three runs of threads take a slice of a head
// of qkv through its scale, bias and rotation to q or the cache; copy the prefix of each prompt; and write the
// lengths that attention reads. A decode step waits for two rounds of loads: qkv and the length, then the angles
// and the page.
//
// Most of a decode step's time here would go to fetching instructions, so a small call rehearses its tokens. The
// decode kernel takes as long to start, so it is admitted at once and has room: a scheduler holds two of these warps
// of 88 registers beside two of plain decode's 168.
//
// To find the scales of tokens or of prompts it runs twice, and the first time only measures.
#include "block_attention/angles.cuh"
#include "block_attention/seq_state.cuh"
#include "generated/spec.cuh"
#include "tile/rows.cuh"

namespace rtc {

// One head of keys or values of one token, and the slot that a slice of it goes to.
struct Destination {
  const BlockInputParams& p;
  const BlockSide& side;
  int sequence, kv_head, head, slot;
  int fresh_slot;  // counts from the sequence's prefix, and leaves out the tokens of earlier calls
  bool is_prompt;
  float scale;
  Place place;

  // `kv_head` counts the heads of K and then those of V.
  RTC_FN Destination(const BlockInputParams& p, const Step& step, int sequence, u32 kv_head, int slot, int fresh_slot)
      : p(p), side(p.sides[kv_head >= p.kv_heads]), sequence(sequence), kv_head(kv_head),
        head(kv_head < p.kv_heads ? kv_head : kv_head - p.kv_heads), slot(slot), fresh_slot(fresh_slot),
        is_prompt(step.kind == Step::prompt), scale(load_scale(side.scale, sequence, head)),
        place(find_place(p.table, sequence, slot)) {}

  RTC_FN int fresh_row() const { return fresh_start(p.steps, sequence) + fresh_slot; }

  RTC_FN void measure(const Slice& x, u32 slice) const {
    if (p.finds == FoundScales::per_token) write(at(p.tops, fresh_row(), kv_head, slice), x.finite_top());
    else if (is_prompt) raise_to(at(p.tops, sequence, kv_head), x.finite_top());
  }

  RTC_FN void find_token_scale(bool publishes) {
    float top = 0;
#pragma unroll 4
    for (u32 slice = 0; slice < p.slices.value; ++slice)
      top = fmaxf(top, read<float>(at(p.tops, fresh_row(), kv_head, slice)));
    scale = scale_for(top, p.largest);
    if (publishes && place.exists) write(at(side.dequant_scale, place.page, place.offset, head), scale);
  }

  RTC_FN void find_prompt_scale(bool publishes) {
    const float found = scale_for(read<float>(at(p.tops, sequence, kv_head)), p.largest);
    scale = p.scaling == Scaling::divide ? found : 1 / found;
    if (!publishes) return;
    write(at(side.dequant_scale, sequence, head), found);
    write(at(side.scale, sequence, head), scale);
  }

  RTC_FN void store(Slice x, const Octets& octets, HalfType type, bool is_rehearsal) {
    const bool is_first_slice = octets.first[0] == 0;
    if (p.finds == FoundScales::per_token) find_token_scale(is_first_slice);
    else if (p.finds == FoundScales::per_prompt && is_prompt) find_prompt_scale(is_first_slice && slot == 0);
    if (side.fresh.data && !is_rehearsal) x.store(at(side.fresh, fresh_row(), head), octets, type);
    if (!place.exists) return;
    char* const row = is_rehearsal ? nullptr : at(side.cache, place.page, place.offset, head);
    if (size_of(side.cache.dtype) != 1) return x.store(row, octets, type);
    const Rounding& rounding = (is_prompt ? p.steps.prompts : p.steps.continued).rounding;
    apply_scale(x.quads, scale, p.scaling, rounding);
    x.store_bytes(row, octets, side.cache.dtype);
  }
};

// A slice of qkv with its scale and bias.
struct QkvChannels {
  LoadedSlice values, bias;

  RTC_FN QkvChannels(const BlockInputParams& p, const char* row, u32 head, const Octets& octets) {
    values.load(row, octets, p.qkv_scale.data);
    if (p.bias.data) bias.load(at(p.bias, head), octets, false);
  }

  // The scale is loaded late, which saves 16 registers.
  RTC_FN Slice real(const BlockInputParams& p, u32 head, const Octets& octets, HalfType type) const {
    LoadedSlice scale;
    if (p.qkv_scale.data) scale.load(at(p.qkv_scale, head), octets, true);
    const Slice x = p.qkv_scale.data
                        ? Slice::of([&](int n) { return type.rounded(values.integers(n) * scale.floats(n)); })
                        : Slice::of([&](int n) { return values.halves(n, type); });
    return p.bias.data ? Slice::of([&](int n) { return type.rounded(x.quads[n] + bias.halves(n, type)); }) : x;
  }
};

RTC_FN void move_token(const BlockInputParams& p, u32 thread, HalfType type, bool is_rehearsal) {
  const u32 head_row = thread / p.slices, n = head_row / p.heads, head = head_row % p.heads;
  const Octets octets(thread % p.slices, p.rope.pairs, p.width);
  const Token token = Token::number(n, p.steps.tokens);
  const bool is_query = head < p.q_heads;
  if (p.only_measures && is_query) return;
  char* const source = at(p.qkv, token.row, token.column, head);
  const QkvChannels projection(p, source, head, octets);

  const Step step(p.steps, token.sequence, token.count);
  char* const query = is_rehearsal ? nullptr : at(p.q, token.row, token.column, is_query ? head : 0);
  if (!step.is_active()) {
    if (is_query) Slice{}.store(query, octets, type);
    return;
  }

  const int slot = step.before + token.index, position = slot - p.steps.prefix;
  const bool turns = octets.are_rotated && head < p.q_heads + p.kv_heads, continues = step.kind == Step::continued;
  Angles angles;
  if (turns && continues && p.rope.frequency_ratio) angles.compute(p.rope, octets, position);
  else if (turns) angles.load(p.rope, octets, token.sequence, position, 0);
  Destination destination(p, step, token.sequence, is_query ? 0 : head - p.q_heads, slot,
                          p.steps.prefix + token.index);

  const Slice unturned = projection.real(p, head, octets, type);
  Slice x = unturned;
  if (turns) {
    x = p.rope.interleaved ? angles.turned<true>(unturned) : angles.turned<false>(unturned);
    if (continues && p.rope.second_column) {
      angles.load(p.rope, octets, token.sequence, position, p.rope.second_column);
      const Slice second = angles.turned<false>(unturned);
      x.quads[2] = second.quads[2], x.quads[3] = second.quads[3];
    }
    x = Slice::of([&](int n) { return type.rounded(x.quads[n]); });
  }

  if (p.only_measures) return destination.measure(x, thread % p.slices);
  char* const update = is_rehearsal ? nullptr : source;
  if (p.updates_qkv && continues) unturned.store(update, octets, type);
  else if (p.updates_qkv) x.store(update, octets, type);
  if (is_query) x.store(query, octets, type);
  else destination.store(x, octets, type, is_rehearsal);
}

RTC_FN void move_prefix(const BlockInputParams& p, u32 thread) {
  const u32 head_row = thread / p.slices, n = head_row / (2 * p.kv_heads);
  const u32 sequence = n / p.steps.prefix, slot = n % p.steps.prefix;
  const Step step(p.steps, sequence, count_tokens(p.steps.tokens, sequence));
  if (step.kind != Step::prompt) return;

  const Octets octets(thread % p.slices, 0, p.width);
  Destination destination(p, step, sequence, head_row % (2 * p.kv_heads), slot, slot);
  LoadedSlice values;
  values.load(at(destination.side.prefix, sequence, slot, destination.head), octets, false);
  const HalfType type(p.dtype);
  const Slice x = Slice::of([&](int n) { return values.halves(n, type); });
  if (p.only_measures) destination.measure(x, thread % p.slices);
  else destination.store(x, octets, type, false);
}

// Attention answers a length of 0 with zeros, and a negative one with NaN.
RTC_FN void write_lengths(const BlockInputParams& p, u32 sequence) {
  const Step step(p.steps, sequence, count_tokens(p.steps.tokens, sequence));
  const auto put = [&](char* lengths, u32 index, int value) { write(lengths + index * sizeof(i32), value); };
  const int length = step.is_active() ? step.before + step.count : step.kind == Step::idle ? 0 : -1;
  const bool is_apart = p.fresh_lens && step.kind == Step::prompt, continues = step.kind == Step::continued;
  put(p.cache_lens, sequence, is_apart ? 0 : length - (continues && p.hides_new_key));
  if (!p.fresh_lens) return;
  put(p.fresh_lens, sequence, continues ? 0 : length);
  put(p.fresh_starts, sequence + 1, fresh_start(p.steps, sequence + 1));
  if (sequence == 0) put(p.fresh_starts, 0, fresh_start(p.steps, 0));
}

RTC_LEAN_KERNEL(block_input, BlockInputParams, kWarps, 88) {
  u32 thread = warp_in_grid<kWarps>() * kLanes + lane();
  admit_next_kernel();
  rehearse_and_wait(p.rehearses, [&](bool is_rehearsal) __attribute__((always_inline)) {
    if (thread >= p.token_threads) return;
    // With a constant type, each conversion is one instruction.
    if (p.dtype == Dtype::bf16) move_token(p, thread, HalfType(Dtype::bf16), is_rehearsal);
    else move_token(p, thread, HalfType(Dtype::fp16), is_rehearsal);
  });
  if (thread < p.token_threads) return;
  thread -= p.token_threads;
  if (thread < p.prefix_threads) return move_prefix(p, thread);
  thread -= p.prefix_threads;
  if (thread < p.length_threads) write_lengths(p, thread);
}

}  // namespace rtc
