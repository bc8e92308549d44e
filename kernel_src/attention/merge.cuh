// Merging attention states by their denominators, and writing the final one.
#pragma once
#include "attention/denominator.cuh"
#include "tile/tensor.cuh"

namespace rtc {

// Four channels of attention over some set of keys. As constructed, the set is empty.
struct State {
  Quad out = {};
  Denominator denominator;

  static RTC_FN State faulty() { return {{{kNaN, kNaN, kNaN, kNaN}}, {kNaN, kNaN}}; }
};

struct Merger {
  float unit = 1;  // a reference times this is in log2 units
  Quad weighted = {};
  Denominator total;

  RTC_FN float factor(const Denominator& part, float top) const {
    return part.is_empty() ? 0.0f : fast_exp2((part.reference - top) * unit);
  }

  RTC_FN void raise(float top) {
    const float shrink = factor(total, top);
    weighted = map<float>(weighted, [&](float x) { return x * shrink; });
    total = {top, total.sum * shrink};
  }

  // An empty state is ignored, whatever its `out` holds.
  template <int kCount>
  RTC_FN void add(const State (&states)[kCount]) {
    float top = total.reference;
#pragma unroll
    for (int n = 0; n < kCount; ++n) top = fmaxf(top, states[n].denominator.reference);
    raise(top);
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const Denominator& part = states[n].denominator;
      const float weight = part.sum * factor(part, top);
      total.sum += weight;
#pragma unroll
      for (int i = 0; i < 4; ++i) weighted[i] = part.is_empty() ? weighted[i] : weighted[i] + weight * states[n].out[i];
    }
  }

  // Joins the mergers of the lanes that are a multiple of `spacing` apart.
  RTC_FN void join_lanes(int spacing) {
    float top = total.reference;
#pragma unroll 1
    for (int bit = spacing; bit < kLanes; bit *= 2) top = fmaxf(top, shuffle(top, lane() ^ bit));
    raise(top);
#pragma unroll 1
    for (int bit = spacing; bit < kLanes; bit *= 2) {  // five sums at once, so their latencies overlap
      total.sum += shuffle(total.sum, lane() ^ bit);
      weighted = map<float>(weighted, [&](float x) { return x + shuffle(x, lane() ^ bit); });
    }
  }

  RTC_FN State result() const {
    const float inverse = total.inverse_sum();
    return {map<float>(weighted, [&](float x) { return x * inverse; }), total};
  }
};

// A sink is one more key, with a value of zero.
RTC_FN State with_sink(const Output& output, int head, const State& state) {
  if (!output.sinks.data) return state;
  const float sink = load_float(at(output.sinks, head), output.sinks.dtype);
  if (sink == -kInf) return state;
  Merger merger;
  merger.add({state, State{{}, Denominator::of_one_key(min(sink, kLargestFloat))}});  // +inf takes all the weight
  return merger.result();
}

// A row's state over all its keys, as it is stored.
RTC_FN State finished(const Output& output, int head, const State& bare) {
  State state = with_sink(output, head, bare);
  const float scale = load_scale(output.scale);
  if (scale != 1) state.out = map<float>(state.out, [&](float x) { return x / scale; });
  if (output.lse_form == LseForm::bare) state.denominator = bare.denominator;
  return state;
}

RTC_FN void store_lse(char* to, LseForm form, const Denominator& denominator) {
  if (form == LseForm::max_and_sum) write(to, denominator);
  else write(to, form == LseForm::bare && denominator.is_empty() ? kInf : denominator.lse());
}

// Finishes and stores four channels of a row.
RTC_FN void store_result(const Output& output, int row, int query, int head, int channel, State state) {
  state = finished(output, head, state);
  row_of(output.out, row, query, head, output.width).store(channel, state.out);
  if (channel == 0 && output.lse.data) store_lse(at(output.lse, row, query, head), output.lse_form, state.denominator);
}

// Four channels of one row in the scratch arrays out[slot][row][width] and denominators[slot][row].
struct PartialQuad {
  char *out, *denominator;
  i64 out_stride, denominator_stride;
  bool owns_denominator;

  RTC_FN PartialQuad(const Partials& partials, u32 row, u32 channel)
      : out(partials.out + (u64(row) * partials.width + channel) * 4),
        denominator(partials.denominators + u64(row) * sizeof(Denominator)),
        out_stride(u64(partials.rows) * partials.width * 4),
        denominator_stride(u64(partials.rows) * sizeof(Denominator)), owns_denominator(channel == 0) {}

  RTC_FN State load(u32 slot) const {
    return {read<Quad>(out + slot * out_stride), read<Denominator>(denominator + slot * denominator_stride)};
  }

  RTC_FN void store(u32 slot, const State& state) const {
    write(out + slot * out_stride, state.out);
    if (owns_denominator) write(denominator + slot * denominator_stride, state.denominator);
  }
};

}  // namespace rtc
