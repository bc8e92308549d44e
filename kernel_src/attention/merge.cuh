// Merging attention states by their LSE, and writing the final one.
#pragma once
#include "tile/tensor.cuh"

namespace rtc {

// Four channels of attention over some set of keys. As constructed, the set is empty.
struct State {
  Quad out = {};
  float lse = -kInf;
};

struct Merger {
  Quad weighted = {};
  float reference = -kInf, sum = 0;

  static RTC_FN float weight(float lse, float reference) {
    return lse == -kInf ? 0.0f : fast_exp2((lse - reference) * kLog2E);
  }

  RTC_FN void raise(float top) {
    const float shrink = weight(reference, top);
    weighted = map<float>(weighted, [&](float x) { return x * shrink; });
    sum *= shrink;
    reference = top;
  }

  // An empty state is ignored, whatever its `out` holds.
  template <int kCount>
  RTC_FN void add(const State (&states)[kCount]) {
    float top = reference;
#pragma unroll
    for (int n = 0; n < kCount; ++n) top = fmaxf(top, states[n].lse);
    raise(top);
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      if (states[n].lse == -kInf) continue;
      const float w = weight(states[n].lse, top);
      sum += w;
#pragma unroll
      for (int i = 0; i < 4; ++i) weighted[i] += w * states[n].out[i];
    }
  }

  // Joins the mergers of the lanes that are a multiple of `spacing` apart.
  RTC_FN void join_lanes(int spacing) {
    raise(warp_max(reference, spacing));
    sum = warp_sum(sum, spacing);
    weighted = map<float>(weighted, [&](float x) { return warp_sum(x, spacing); });
  }

  RTC_FN State result() const {
    const float inverse = sum == 0 ? 0.0f : 1.0f / sum;
    return {map<float>(weighted, [&](float x) { return x * inverse; }), reference + fast_log2(sum) * kLn2};
  }
};

// Adds the sink, which is one more state with a value of zero, and stores four channels of a row.
RTC_FN void store_result(const Output& output, int row, int query, int head, int channel, State state) {
  if (output.sinks.data) {
    Merger merger;
    merger.add({state, State{{}, load_float(at(output.sinks, head), output.sinks.dtype)}});
    state = merger.result();
  }
  const float scale = load_scale(output.scale);
  if (scale != 1) state.out = map<float>(state.out, [&](float x) { return x / scale; });
  row_of(output.out, row, query, head, output.width).store(channel, state.out);
  if (channel == 0 && output.lse.data) write(at(output.lse, row, query, head), state.lse);
}

// Partial results in scratch memory: out[slot][row][width] and lse[slot][row], both fp32.
RTC_FN State load_partial(const Partials& partials, int slot, int row, int channel) {
  const i64 n = i64(slot) * partials.rows + row;
  return {read<Quad>(partials.out + (n * partials.width + channel) * 4), read<float>(partials.lse + n * 4)};
}

RTC_FN void store_partial(const Partials& partials, int slot, int row, int channel, const State& state) {
  const i64 n = i64(slot) * partials.rows + row;
  write(partials.out + (n * partials.width + channel) * 4, state.out);
  if (channel == 0) write(partials.lse + n * 4, state.lse);
}

}  // namespace rtc
