// A ring of shared buffers between one writer at a time and many reading warps. Use n, counted from the
// start of the kernel, has slot n % kSlots. `Turns` orders the warpgroups that read.
#pragma once
#include "target/hopper/instructions.cuh"
#include "target/target.cuh"

namespace rtc {

template <int kSlots>
struct Ring {
  Mbarrier full[kSlots], empty[kSlots];

  RTC_FN void init(int reading_warps) {
    for (int slot = 0; slot < kSlots; ++slot) {
      full[slot].init(1);
      empty[slot].init(reading_warps);
    }
  }

  // The writer waits for room, and then arrives at `filling` or has TMA complete it.
  RTC_FN void wait_for_room(u32 n) { empty[n % kSlots].wait((n / kSlots + 1) % 2); }
  RTC_FN Mbarrier& filling(u32 n) { return full[n % kSlots]; }

  // For what the warp wrote with ordinary stores.
  RTC_FN void publish(u32 n) {
    fence_async_proxy();
    sync_warp();
    if (lane() == 0) filling(n).arrive();
  }

  RTC_FN void wait_for_data(u32 n) { full[n % kSlots].wait(n / kSlots % 2); }

  RTC_FN void release(u32 n) {
    sync_warp();
    if (is_elected()) empty[n % kSlots].arrive();  // with no register to spare, lane() would ask the hardware each time
  }
};

// kGroups warpgroups take turns to start their products, so that each one's softmax runs under the others' products.
template <int kGroups>
struct Turns {
  int group;

  RTC_FN explicit Turns(int group) : group(group) {
    if (group == kGroups - 1) pass();
  }

  RTC_FN void wait() const { wait_at_named(1 + group, 8); }
  RTC_FN void pass() const { arrive_at_named(group == kGroups - 1 ? 1 : 2 + group, 8); }
};

}  // namespace rtc
