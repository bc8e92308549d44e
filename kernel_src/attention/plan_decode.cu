// Writes the split-KV boundaries that the warps of a decode kernel would otherwise each find for themselves.
#include "attention/split_kv.cuh"
#include "generated/ops/plan_decode.cuh"
#include "generated/spec.cuh"

namespace rtc {

RTC_KERNEL(plan_decode, PlanParams, kWarps) {
  const int partition_id = warp_in_grid<kWarps>();
  pdl_wait_and_launch_dependents();
  if (partition_id > p.max_partitions) return;

  const Boundary boundary =
      Partitioner(p.batch, p.schedule, p.tile_keys).boundary(min(partition_id, p.schedule.num_partitions));
  if (lane() == 0) write(p.schedule.plan + partition_id * sizeof(Boundary), boundary);
}

}  // namespace rtc
