// append_kv.cu with dynamic scales, where a key is first reduced by a multiple of its sequence's offset if that pays.
#include "generated/ops/kv_cache/offsets.cuh"
#include "generated/spec.cuh"
#include "kv_cache/append.cuh"
#include "tile/key_offset.cuh"

namespace rtc {

// A key less `multiple` times the offset.
struct Residual {
  Row key, offset;
  float multiple = 0;

  RTC_FN Float4 load(int first) const {
    Float4 x = key.load(first);
    if (multiple == 0) return x;
    const Float4 subtracted = offset.load(first);
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = fmaf(-multiple, subtracted[i], x[i]);
    return x;
  }

  // That which leaves the shortest residual, as a bf16. It is 0 unless it is finite.
  RTC_FN float best_multiple() const {
    const float best = half_to_float<Dtype::bf16>(round_to_bf16(warp_dot(key, offset) / warp_dot(offset, offset)));
    return fabsf(best) < kInf ? best : 0.0f;
  }

  RTC_FN float amax() const {
    float largest = 0;
    for (int first = 4 * lane(); first < key.length; first += kWarpValues) {
      const Float4 x = load(first);
#pragma unroll
      for (int i = 0; i < 4; ++i) largest = fmaxf(largest, fabsf(x[i]));
    }
    return warp_max(largest);
  }
};

RTC_KERNEL(append_less_offsets, AppendLessOffsetsParams, kWarps) {
  Append append;
  pdl_wait_and_launch_dependents();
  if (!append.find(p.append, warp_in_grid<kWarps>())) return;

  const AppendSideParams& side = p.append.sides[append.side];
  Residual residual = {append.source(side)};
  const float amax = row_amax(residual.key, 0);
  float scale = scale_for(amax, side.largest);
  if (append.side == 0) {
    residual.offset = row_of(p.offsets, load_integer(p.first_pages, append.token), 0, append.head, side.width);
    residual.multiple = residual.best_multiple();
    if (const float rest = residual.amax(); rest * kLeastGain < amax && residual.multiple != 0)
      scale = with_offset_multiple(scale_for(rest, side.largest), residual.multiple);
    else
      residual.multiple = 0;
  }
  if (lane() == 0) write(append.scales(side).data, scale);
  const auto scaled = [&](int first) { return map<float>(residual.load(first), [&](float x) { return x / scale; }); };
  if (side.groups.data) return append.nvfp4(side).store(scaled);
  for (int first = 4 * lane(); first < side.width; first += kWarpValues) append.cache(side).store(first, scaled(first));
}

}  // namespace rtc
