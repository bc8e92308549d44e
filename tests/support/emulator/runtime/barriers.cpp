// The block barrier and the named barriers. They count warps.
#include "runtime.h"

namespace emulator {
namespace {

struct Barrier {
  int arrived, needed, generation;

  void complete_at(int count) {
    if (arrived == count) *this = {0, 0, generation + 1};
  }
};

Barrier whole_block, named[16];

struct SyncBlock {
  static void run(const SyncBlock*) {
    ++whole_block.arrived;
    const auto is_over = [before = whole_block.generation] {
      whole_block.complete_at(block.unfinished_warps);  // asked each time, since a warp that returns can open it too
      return whole_block.generation != before;
    };
    suspend(is_over,
            [] { return text("sync_block, with %d of %d warps", whole_block.arrived, block.unfinished_warps); });
  }
};

struct NamedBarrierArrive {
  int id, warps;
  bool waits;

  static void run(const NamedBarrierArrive* lanes) {
    const int id = lanes->id, warps = lanes->warps;
    for (int l = 1; l < block.lanes; ++l)
      if (lanes[l].id != id || lanes[l].warps != warps || lanes[l].waits != lanes->waits)
        fail("the lanes of a warp disagree about a named barrier");
    if (id < 1 || id > 15 || warps < 1) fail("there is no named barrier %d of %d warps", id, warps);
    Barrier& barrier = named[id];
    if (barrier.arrived++ && barrier.needed != warps)
      fail("named barrier %d is given counts of both %d and %d warps", id, barrier.needed, warps);
    const int before = barrier.generation;
    barrier.needed = warps;
    barrier.complete_at(warps);
    if (!lanes->waits) return offer_yield();
    suspend([=] { return named[id].generation != before; },
            [=] { return text("named barrier %d, with %d of %d warps", id, named[id].arrived, warps); });
  }
};

}  // namespace

void sync_block() { run_collective(SyncBlock{}); }
void named_barrier_arrive(int id, int warps, bool waits) { run_collective(NamedBarrierArrive{id, warps, waits}); }

void reset_barriers() {
  whole_block = {};
  memset(named, 0, sizeof named);
}

}  // namespace emulator
