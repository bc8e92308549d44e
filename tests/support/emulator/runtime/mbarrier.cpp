// Mbarriers, and the loads that report to them. A load poisons its destination when it is issued, and
// lands only when a warp needs the phase to end.
#include "runtime.h"

namespace emulator {

bool is_loading[kMaxSharedBytes / 128];

namespace {

struct Load {
  u32 offset;
  std::vector<char> data;
};

struct Mbarrier {
  u32 offset;
  int arrivals, missing_arrivals;
  int missing_bytes = 0;  // announced less issued: below zero while loads are ahead of their announcement
  u32 phase = 0;
  std::vector<Load> loads;

  // After an arrival or a load. A phase that has loads stays open until `has_passed` lands them.
  void update() {
    if (!missing_arrivals && missing_bytes < 0)
      fail("the mbarrier at shared byte %u gets %d more bytes than were announced", offset, -missing_bytes);
    if (loads.empty()) try_to_end_phase();
    offer_yield();
  }

  void try_to_end_phase() {
    if (missing_arrivals || missing_bytes) return;
    for (const Load& load : loads) {
      memcpy(current.shared + load.offset, load.data.data(), load.data.size());
      memset(is_loading + load.offset / 128, false, load.data.size() / 128);
    }
    loads.clear();
    missing_arrivals = arrivals;
    ++phase;
  }

  bool has_passed(u32 parity) {
    if (phase % 2 == parity) try_to_end_phase();
    return phase % 2 != parity;
  }
};

// Shared memory holds this tag plus an index, so that a barrier that was overwritten is noticed too.
constexpr u64 kTag = 0x6d62617200000000;
std::vector<Mbarrier> mbarriers;

u32 index_of(const u64* barrier) {
  const u32 offset = shared_offset(barrier, 8);
  const u64 index = *barrier - kTag;
  if (index >= mbarriers.size() || mbarriers[index].offset != offset)
    fail("the mbarrier at shared byte %u is uninitialised or was overwritten", offset);
  return index;
}

struct Wait {
  u64* barrier;
  u32 parity;

  static void run(const Wait* lanes) {
    const u32 index = index_of(lanes->barrier), parity = lanes->parity;
    for (int l = 1; l < block.lanes; ++l)
      if (lanes[l].barrier != lanes->barrier || lanes[l].parity != parity)
        fail("the lanes of a warp disagree about an mbarrier wait");
    if (parity > 1) fail("an mbarrier wait has parity %u", parity);
    const auto reason = [=] {
      const Mbarrier& m = mbarriers[index];
      return text("phase %u of the mbarrier at shared byte %u, which lacks %d of %d arrivals and %d bytes", m.phase,
                  m.offset, m.missing_arrivals, m.arrivals, m.missing_bytes);
    };
    suspend([=] { return mbarriers[index].has_passed(parity); }, reason);
  }
};

}  // namespace

void mbarrier_init(u64* barrier, int arrivals) {
  const u32 offset = shared_offset(barrier, 8);
  if (offset % 8) fail("a misaligned mbarrier");
  if (arrivals < 1 || arrivals >= 1 << 20) fail("an mbarrier cannot count %d arrivals", arrivals);
  *barrier = kTag + mbarriers.size();
  mbarriers.push_back({offset, arrivals, arrivals});
}

void mbarrier_arrive(u64* barrier, int bytes) {
  Mbarrier& m = mbarriers[index_of(barrier)];
  if (bytes < 0 || bytes >= 1 << 20) fail("an mbarrier cannot expect %d bytes", bytes);
  if (!m.missing_arrivals) fail("too many arrivals in phase %u of the mbarrier at shared byte %u", m.phase, m.offset);
  --m.missing_arrivals;
  m.missing_bytes += bytes;
  m.update();
}

void mbarrier_wait(u64* barrier, u32 parity) { run_collective(Wait{barrier, parity}); }

void load_through(u64* barrier, u32 offset, std::vector<char> data) {
  Mbarrier& m = mbarriers[index_of(barrier)];
  for (u32 at = offset; at < offset + data.size(); at += 128) {
    if (is_loading[at / 128]) fail("two TMA loads are in flight to shared byte %u", at);
    is_loading[at / 128] = true;
  }
  memset(current.shared + offset, 0xff, data.size());
  m.missing_bytes -= data.size();
  m.loads.push_back({offset, std::move(data)});
  m.update();
}

void reset_mbarriers() {
  mbarriers.clear();
  memset(is_loading, false, sizeof is_loading);
}

// On a GPU, such a load could land in the memory of the next block.
void check_loads_landed() {
  for (const Mbarrier& m : mbarriers)
    if (!m.loads.empty()) fail("nobody waited for the TMA load to shared byte %u", m.loads[0].offset);
}

}  // namespace emulator
