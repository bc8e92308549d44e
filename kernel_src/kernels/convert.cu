// Copies between any strides and dtypes, with a scale: quantises, dequantises, packs and fills.
#include "generated/spec.cuh"
#include "tile/rows.cuh"

namespace rtc {

RTC_KERNEL(convert, ConvertParams, kWarps) {
  const Segment segment = Segment::number(warp_in_grid<kWarps>(), p.grid);
  follow_previous_kernel();
  if (segment.is_outside(p.grid)) return;

  const Row to = segment.of(p.result), from = segment.of(p.source), scales = segment.of(p.scale);
  for (i64 first = segment.lane_begin(); first < segment.end; first += kWarpValues) {
    const Quad scale = load_scales(scales, p.scale.value, first);
    if (from.data) convert_quad(to, from, first, scale, p.scaling); else to.store(first, scale);
  }
}

}  // namespace rtc
