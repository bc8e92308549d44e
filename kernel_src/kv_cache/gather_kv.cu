// Reads tokens out of a paged cache: the inverse of append_kv.cu. A negative slot gives zeros, and one beyond the cache
// gives NaN.
#include "generated/ops/kv_cache/gather.cuh"
#include "generated/spec.cuh"
#include "kv_cache/append.cuh"

namespace rtc {

RTC_KERNEL(gather_kv, GatherParams, kWarps) {
  Append entry;
  pdl_wait_and_launch_dependents();
  const bool exists = entry.find(p.rows, warp_in_grid<kWarps>());
  if (entry.token >= p.rows.tokens) return;
  if (p.kept && entry.side == 0 && entry.head == 0 && lane() == 0)
    write<i64>(p.kept + entry.token * sizeof(i64), exists ? load_integer(p.destinations, entry.token) : -1);

  const AppendSideParams& side = p.rows.sides[entry.side];
  const Row to = entry.source(side);
  const float blank = exists || load_integer(p.rows.slots, entry.token) < 0 ? 0.0f : kNaN;
  for (int first = 4 * lane(); first < side.width; first += kWarpValues) {
    if (exists) {
      const Float4 scale = load_scales(entry.scales(side), side.scale.value, first);
      if (!side.groups.data) convert4(to, entry.cache(side), first, scale, side.scaling);
      else to.store(first, map<float>(entry.nvfp4(side).load(first), [&](float x) { return x * scale[0]; }));
    } else {
      to.store(first, {{blank, blank, blank, blank}});
    }
  }
}

}  // namespace rtc
