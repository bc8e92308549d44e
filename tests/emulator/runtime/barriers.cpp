// The block barrier and the named barriers. They count warps.
#include "runtime.h"

namespace emulator {
namespace {

struct Barrier {
  int arrived, needed, openings;

  void open_at(int count) {
    if (arrived == count) *this = {0, 0, openings + 1};
  }
};

Barrier whole_block, named[16];

struct SyncBlock {
  static void run(const SyncBlock*) {
    ++whole_block.arrived;
    const auto is_over = [before = whole_block.openings] {
      whole_block.open_at(block.live_warps);  // asked each time, since a warp that returns can open it too
      return whole_block.openings != before;
    };
    suspend(is_over, [] { return text("sync_block, with %d of %d warps", whole_block.arrived, block.live_warps); });
  }
};

struct ArriveAtNamed {
  int name, warps;
  bool waits;

  static void run(const ArriveAtNamed* lanes) {
    const int name = lanes->name, warps = lanes->warps;
    for (int l = 1; l < block.lanes; ++l)
      if (lanes[l].name != name || lanes[l].warps != warps || lanes[l].waits != lanes->waits)
        fail("the lanes of a warp disagree about a named barrier");
    if (name < 1 || name > 15 || warps < 1) fail("there is no named barrier %d of %d warps", name, warps);
    Barrier& barrier = named[name];
    if (barrier.arrived++ && barrier.needed != warps)
      fail("named barrier %d is given counts of both %d and %d warps", name, barrier.needed, warps);
    const int before = barrier.openings;
    barrier.needed = warps;
    barrier.open_at(warps);
    if (!lanes->waits) return offer_turn();
    suspend([=] { return named[name].openings != before; },
            [=] { return text("named barrier %d, with %d of %d warps", name, named[name].arrived, warps); });
  }
};

}  // namespace

void sync_block() { join(SyncBlock{}); }
void arrive_at_named(int name, int warps, bool waits) { join(ArriveAtNamed{name, warps, waits}); }

void reset_barriers() {
  whole_block = {};
  memset(named, 0, sizeof named);
}

}  // namespace emulator
