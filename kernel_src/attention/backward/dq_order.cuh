// The deterministic mode: key tiles add to a tile of dQ in the order of their keys.
//
// Each key tile publishes the step that it will add next. Steps fall, so it may add once all earlier key tiles of its
// sequence and heads have published lower ones. Blocks draw their work from a counter, so those tiles have started.
#pragma once
#include "attention/backward/key_tile.cuh"

namespace rtc {

struct DqOrder {
  static constexpr u32 kFinished = ~0u;

  int unfinished;  // how far back the earliest key tile lies that may not have finished

  RTC_FN explicit DqOrder(const KeyTile& tile) : unfinished(tile.index) {}

  // The counter comes first, and then a word for each key tile. All start as 0.
  static RTC_FN u32* words(const BackwardParams& p) { return reinterpret_cast<u32*>(RTC_GLOBAL(p.tiling.progress)); }
  static RTC_FN u32 progress_before(const Step& step) { return kFinished - 1 - step.number; }

  // One warp of the block calls it.
  static RTC_FN u32 draw_work(const BackwardParams& p) {
    if (!p.tiling.progress) return block_index();
    return uniform(lane() == 0 ? atomic_add(words(p), 1) : 0);
  }

  // A whole warp calls it.
  RTC_FN void wait(const BackwardParams& p, const KeyTile& tile, const Step& step) {
    if (!p.tiling.progress) return;
    const u32* const own = words(p) + 1 + tile.id;
    const auto load = [&](int back) { return back > 0 ? load_relaxed(own - back) : kFinished; };
#pragma unroll 1
    for (bool is_early = true; is_early;) {
      const u32 earliest = load(unfinished - lane());
      u32 least = earliest;
#pragma unroll 1
      for (int back = unfinished - kLanes - lane(); back > 0; back -= 3 * kLanes)
        least = min(min(least, load(back)), min(load(back - kLanes), load(back - 2 * kLanes)));
      is_early = warp_any(least <= progress_before(step));
      if (!warp_any(earliest != kFinished)) unfinished = max(unfinished - kLanes, 0);
    }
    fence_device();
    sync_warp();
  }

  // One thread calls it, after the block has added all steps before this one, which need not exist.
  static RTC_FN void publish(const BackwardParams& p, const KeyTile& tile, const Step& step) {
    if (!p.tiling.progress) return;
    fence_device();
    store_relaxed(words(p) + 1 + tile.id, progress_before(step));
  }
};

}  // namespace rtc
