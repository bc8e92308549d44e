// Where the state of a query row goes: to the output, with its sink and scale, or to the split-KV partial results.
#pragma once
#include "attention/merge.cuh"
#include "generated/ops/attention/split_kv.cuh"

namespace rtc {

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
