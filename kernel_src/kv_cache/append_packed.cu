// Writes new tokens as packed MLA rows: the latent part quantised with one scale per group, and the rope part unscaled.
#include "generated/spec.cuh"
#include "kv_cache/append.cuh"

namespace rtc {

RTC_KERNEL(append_packed, AppendPackedParams, kWarps) {
  Append append;
  pdl_wait_and_launch_dependents();
  if (!append.find(p.append, warp_in_grid<kWarps>())) return;

  const AppendSideParams& side = p.append.sides[append.side];
  const Row from = append.source(side), to = append.cache(side);
  if (p.grouping.rule == GroupRule::nvfp4)
    return Nvfp4Row{to.data, append.scales(side).data, side.width}.store([&](int first) { return from.load(first); });
  for (int start = 0; start < side.width; start += kWarpValues) {
    const int first = start + 4 * lane();
    if (append.side == 0) store_grouped(to, append.scales(side), first, from.load(first), p.grouping);
    else convert4(to, from, first, {{1, 1, 1, 1}}, Scaling::none);
  }
}

}  // namespace rtc
