// Producer-consumer synchronisation for Hopper's warp-specialised kernels.
#pragma once
#include "target/hopper/instructions.cuh"
#include "target/target.cuh"

namespace rtc {

// Who arrives at a barrier for a warp. One lane is enough after sync_warp(). But racecheck credits an arrival only to
// the lane that makes it, so it can check ordinary loads and stores only if every lane arrives.
enum class Arrival { one_lane, every_lane };

// The barriers of a circular buffer in shared memory, between producer and consumer warps. The n-th use, counted from
// the start of the kernel, takes stage n % kDepth.
template <int kDepth, Arrival kProducers = Arrival::one_lane, Arrival kConsumers = Arrival::one_lane>
struct Pipeline {
  Mbarrier full[kDepth], empty[kDepth];

  // `producer_warps` fill each stage together.
  RTC_FN void init(int consumer_warps, int producer_warps = 1) {
    for (int stage = 0; stage < kDepth; ++stage) {
      full[stage].init(producer_warps * (kProducers == Arrival::every_lane ? kLanes : 1));
      empty[stage].init(consumer_warps * (kConsumers == Arrival::every_lane ? kLanes : 1));
    }
  }

  // The producer acquires a stage, and then arrives at its full barrier or has TMA complete it.
  RTC_FN void producer_acquire(u32 n) { empty[n % kDepth].wait((n / kDepth + 1) % 2); }
  RTC_FN Mbarrier& full_barrier(u32 n) { return full[n % kDepth]; }

  // For a stage that the warp filled with ordinary stores.
  RTC_FN void producer_commit(u32 n) {
    fence_async_proxy();
    producer_commit_unfenced(n);
  }

  // The fence waits for the stores. If the producer has no time for that, the consumer fences after its wait.
  RTC_FN void producer_commit_unfenced(u32 n) {
    sync_warp();
    if (kProducers == Arrival::every_lane || lane() == 0) full_barrier(n).arrive();
  }

  RTC_FN void consumer_wait(u32 n) { full[n % kDepth].wait(n / kDepth % 2); }

  RTC_FN void consumer_release(u32 n) {
    sync_warp();
    // Not lane(), which would reread a special register where registers are short.
    if (kConsumers == Arrival::every_lane || elect_one()) empty[n % kDepth].arrive();
  }
};

// Ping-pong scheduling: the warpgroups take turns to issue their GEMMs, so that each one's softmax overlaps the GEMMs
// of the others.
template <int kWarpgroups>
struct PingPong {
  int warpgroup;

  RTC_FN explicit PingPong(int warpgroup) : warpgroup(warpgroup) {
    if (warpgroup == kWarpgroups - 1) signal_next();
  }

  RTC_FN void wait() const { named_barrier_sync(1 + warpgroup, 8); }
  RTC_FN void signal_next() const { named_barrier_arrive(warpgroup == kWarpgroups - 1 ? 1 : 2 + warpgroup, 8); }
};

}  // namespace rtc
