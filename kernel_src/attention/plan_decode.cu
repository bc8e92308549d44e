// Writes down the cuts that the warps of a decode kernel would each find for themselves.
#include "attention/split_kv.cuh"
#include "generated/spec.cuh"

namespace rtc {

RTC_KERNEL(plan_decode, PlanParams, kWarps) {
  const int part = warp_in_grid<kWarps>();
  follow_previous_kernel();
  if (part > p.room) return;

  const Cut cut = Balancer(p.batch, p.schedule, p.tile_keys).cut(min(part, p.schedule.parts));
  if (lane() == 0) write(p.schedule.plan + part * sizeof(Cut), cut);
}

}  // namespace rtc
