// Raises each scale until the values that share it fit the stored type.
#include "generated/spec.cuh"
#include "tile/rows.cuh"

namespace rtc {

RTC_KERNEL(find_scales, FindScalesParams, kWarps) {
  const Segment segment = Segment::number(warp_in_grid<kWarps>(), p.grid);
  pdl_wait_and_launch_dependents();
  if (segment.is_outside(p.grid)) return;

  const Row values = segment.of(p.source), scales = segment.of(p.scale);
  if (scales.stride == 0) {
    const float needed = scale_for(row_amax(values, segment.begin), p.largest);
    if (lane() == 0) atomic_max_positive(scales.data, needed);
    return;
  }
  for (i64 first = segment.lane_begin(); first < segment.end; first += kWarpValues) {
    const Float4 x = values.load(first);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (first + i < segment.end)
        atomic_max_positive(scales.data + (first + i) * scales.stride, scale_for(finite_abs(x[i]), p.largest));
  }
}

}  // namespace rtc
