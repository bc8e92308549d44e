// Merges attention states over separate sets of keys, and writes the final result.
#pragma once
#include "attention/denominator.cuh"
#include "tile/tensor.cuh"

namespace rtc {

// Four channels of the attention output over some set of keys, with its denominator. The default is the empty set.
struct State {
  Float4 out = {};
  Denominator denominator;

  static RTC_FN State faulty() { return {{{kNaN, kNaN, kNaN, kNaN}}, {kNaN, kNaN}}; }
};

struct Merger {
  float to_log2 = 1;  // a row_max times this is in log2 units
  Float4 weighted = {};
  Denominator total;

  RTC_FN float factor(const Denominator& part, float new_max) const {
    return part.is_empty() ? 0.0f : fast_exp2((part.row_max - new_max) * to_log2);
  }

  RTC_FN void rescale_to(float new_max) {
    const float rescale = factor(total, new_max);
    weighted = map<float>(weighted, [&](float x) { return x * rescale; });
    total = {new_max, total.sum * rescale};
  }

  // An empty state is ignored, whatever its `out` holds.
  template <int kCount>
  RTC_FN void add(const State (&states)[kCount]) {
    float new_max = total.row_max;
#pragma unroll
    for (int n = 0; n < kCount; ++n) new_max = fmaxf(new_max, states[n].denominator.row_max);
    rescale_to(new_max);
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const Denominator& part = states[n].denominator;
      const float weight = part.sum * factor(part, new_max);
      total.sum += weight;
#pragma unroll
      for (int i = 0; i < 4; ++i) weighted[i] = part.is_empty() ? weighted[i] : weighted[i] + weight * states[n].out[i];
    }
  }

  // Merges the states of the lanes that are a multiple of `spacing` apart.
  RTC_FN void reduce_lanes(int spacing) {
    float new_max = total.row_max;
#pragma unroll 1
    for (int bit = spacing; bit < kLanes; bit *= 2) new_max = fmaxf(new_max, shuffle(new_max, lane() ^ bit));
    rescale_to(new_max);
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

// An attention sink is one more key, with a value of zero.
RTC_FN State with_sink(const Output& output, int head, const State& state) {
  if (!output.sinks.data) return state;
  const float sink = load_float(at(output.sinks, head), output.sinks.dtype);
  if (sink == -kInf) return state;
  Merger merger;
  merger.add({state, State{{}, Denominator::of_one_key(min(sink, kLargestFloat))}});  // +inf takes all the weight
  return merger.result();
}

// Applies the sink and the output scale to a row's state over all its keys.
RTC_FN State finalize(const Output& output, int head, const State& bare) {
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

// Finalises and stores four channels of a row.
RTC_FN void store_result(const Output& output, int row, int query, int head, int channel, State state) {
  state = finalize(output, head, state);
  row_of(output.out, row, query, head, output.width).store(channel, state.out);
  if (channel == 0 && output.lse.data) store_lse(at(output.lse, row, query, head), output.lse_form, state.denominator);
}

// Four channels of one row of the split-KV partial results, out[slot][row][width] and denominators[slot][row].
struct PartialResult {
  char *out, *denominator;
  i64 out_stride, denominator_stride;
  bool owns_denominator;

  RTC_FN PartialResult(const Partials& partials, u32 row, u32 channel)
      : out(partials.out + (u64(row) * partials.width + channel) * 4),
        denominator(partials.denominators + u64(row) * sizeof(Denominator)),
        out_stride(u64(partials.rows) * partials.width * 4),
        denominator_stride(u64(partials.rows) * sizeof(Denominator)), owns_denominator(channel == 0) {}

  RTC_FN State load(u32 slot) const {
    return {read<Float4>(out + slot * out_stride), read<Denominator>(denominator + slot * denominator_stride)};
  }

  RTC_FN void store(u32 slot, const State& state) const {
    write(out + slot * out_stride, state.out);
    if (owns_denominator) write(denominator + slot * denominator_stride, state.denominator);
  }
};

}  // namespace rtc
