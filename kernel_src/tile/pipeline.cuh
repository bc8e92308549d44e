// Producer-consumer synchronisation for Hopper's warp-specialised kernels.
#pragma once
#include "target/hopper/instructions.cuh"
#include "target/target.cuh"

namespace rtc {

// The barriers of a circular buffer in shared memory, between producer and consumer warps. The n-th use, counted from
// the start of the kernel, takes stage n % kDepth.
template <int kDepth>
struct Pipeline {
  Mbarrier full[kDepth], empty[kDepth];

  // `producer_warps` fill each stage together.
  RTC_FN void init(int consumer_warps, int producer_warps = 1) {
    for (int stage = 0; stage < kDepth; ++stage) {
      full[stage].init(producer_warps);
      empty[stage].init(consumer_warps);
    }
  }

  // The producer acquires a stage, and then arrives at its full barrier or has TMA complete it.
  RTC_FN void producer_acquire(u32 n) { empty[n % kDepth].wait((n / kDepth + 1) % 2); }
  RTC_FN Mbarrier& full_barrier(u32 n) { return full[n % kDepth]; }

  // For a stage that the warp filled with ordinary stores.
  RTC_FN void producer_commit(u32 n) {
    fence_async_proxy();
    sync_warp();
    if (lane() == 0) full_barrier(n).arrive();
  }

  RTC_FN void consumer_wait(u32 n) { full[n % kDepth].wait(n / kDepth % 2); }

  RTC_FN void consumer_release(u32 n) {
    sync_warp();
    if (elect_one()) empty[n % kDepth].arrive();  // short of registers, lane() would reread a special register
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
