// Reads tokens out of a paged cache: append_kv.cu the other way.
// A negative slot gives zeros, and one beyond the cache NaN.
#include "generated/spec.cuh"
#include "kv_cache/append.cuh"

namespace rtc {

RTC_KERNEL(gather_kv, GatherParams, kWarps) {
  Append item;
  follow_previous_kernel();
  const bool exists = item.find(p.rows, warp_in_grid<kWarps>());
  if (item.token >= p.rows.tokens) return;
  if (p.kept && item.side == 0 && item.head == 0 && lane() == 0)
    write<i64>(p.kept + item.token * sizeof(i64), exists ? load_integer(p.destinations, item.token) : -1);

  const AppendSide& side = p.rows.sides[item.side];
  const Row to = item.source(side);
  const float blank = exists || load_integer(p.rows.slots, item.token) < 0 ? 0.0f : kNaN;
  for (int first = 4 * lane(); first < side.width; first += kWarpValues) {
    if (exists) {
      const Quad scale = load_scales(item.scales(side), side.scale.value, first);
      convert_quad(to, item.cache(side), first, scale, side.scaling);
    } else {
      to.store(first, {{blank, blank, blank, blank}});
    }
  }
}

}  // namespace rtc
