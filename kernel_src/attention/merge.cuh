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
      const float w = weight(states[n].lse, top);
      sum += w;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        weighted[i] = states[n].lse == -kInf ? weighted[i] : weighted[i] + w * states[n].out[i];
    }
  }

  // Joins the mergers of the lanes that are a multiple of `spacing` apart.
  RTC_FN void join_lanes(int spacing) {
    float top = reference;
#pragma unroll 1
    for (int bit = spacing; bit < kLanes; bit *= 2) top = fmaxf(top, shuffle(top, lane() ^ bit));
    raise(top);
#pragma unroll 1
    for (int bit = spacing; bit < kLanes; bit *= 2) {  // five sums at once, so their latencies overlap
      sum += shuffle(sum, lane() ^ bit);
      weighted = map<float>(weighted, [&](float x) { return x + shuffle(x, lane() ^ bit); });
    }
  }

  RTC_FN State result() const {
    const float inverse = sum == 0 ? 0.0f : fast_reciprocal(sum);
    return {map<float>(weighted, [&](float x) { return x * inverse; }), reference + fast_log2(sum) * kLn2};
  }
};

// A sink is one more state, with a value of zero.
RTC_FN State with_sink(const Output& output, int head, const State& state) {
  if (!output.sinks.data) return state;
  Merger merger;
  const float sink = load_float(at(output.sinks, head), output.sinks.dtype);
  merger.add({state, State{{}, min(sink, 3e38f)}});  // an infinite one takes all the weight
  return merger.result();
}

// A row's state over all its keys, as it is stored.
RTC_FN State finished(const Output& output, int head, const State& bare) {
  State state = with_sink(output, head, bare);
  const float scale = load_scale(output.scale);
  if (scale != 1) state.out = map<float>(state.out, [&](float x) { return x / scale; });
  if (output.bare_lse) state.lse = bare.lse == -kInf ? kInf : bare.lse;
  return state;
}

// Finishes and stores four channels of a row.
RTC_FN void store_result(const Output& output, int row, int query, int head, int channel, State state) {
  state = finished(output, head, state);
  row_of(output.out, row, query, head, output.width).store(channel, state.out);
  if (channel == 0 && output.lse.data) write(at(output.lse, row, query, head), state.lse);
}

// Four channels of one row in the scratch arrays out[slot][row][width] and lse[slot][row].
struct PartialQuad {
  char *out, *lse;
  i64 out_stride, lse_stride;
  bool owns_lse;

  RTC_FN PartialQuad(const Partials& partials, u32 row, u32 channel)
      : out(partials.out + (u64(row) * partials.width + channel) * 4), lse(partials.lse + u64(row) * 4),
        out_stride(u64(partials.rows) * partials.width * 4), lse_stride(u64(partials.rows) * 4),
        owns_lse(channel == 0) {}

  RTC_FN State load(u32 slot) const {
    return {read<Quad>(out + slot * out_stride), read<float>(lse + slot * lse_stride)};
  }

  RTC_FN void store(u32 slot, const State& state) const {
    write(out + slot * out_stride, state.out);
    if (owns_lse) write(lse + slot * lse_stride, state.lse);
  }
};

}  // namespace rtc
