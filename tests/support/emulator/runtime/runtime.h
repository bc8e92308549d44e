// What the files of the runtime offer to each other.
#pragma once
#include <string.h>

#include <functional>
#include <string>
#include <vector>

#include "../include/emulator.h"

namespace emulator {

constexpr int kMaxThreads = 1024, kMaxWarps = 32;
constexpr u32 kMaxSharedBytes = 256 << 10;

struct Block {
  int lanes, unfinished_warps;
  u32 shared_bytes;
};
extern Block block;

inline int current_warp() { return current.index / block.lanes; }

template <class To, class From>
To bit_cast(const From& from) { return __builtin_bit_cast(To, from); }

[[gnu::format(printf, 1, 2)]] std::string text(const char* format, ...);
[[noreturn, gnu::format(printf, 1, 2)]] void fail(const char* format, ...);

// Holds this lane until its whole warp has come, and runs `collective` once, as lane 0.
void rendezvous(void (*collective)());

// Has `Operands::run` carry out an instruction on the operands of all lanes. Call it last: as a tail
// call it leaves no return to mispredict, which would cost more than the switch of fibers.
template <class Operands>
void run_collective(const Operands& mine) {
  static Operands all[kMaxThreads];
  all[current.index] = mine;
  rendezvous([] { Operands::run(all + current.index); });
}

// For a collective: holds the warp until `is_over`. The reason is asked for in a deadlock.
void suspend(std::function<bool()> is_over, std::function<std::string()> reason);

// This warp may have unblocked another, which should run next if it ranks higher.
void offer_yield();

// From now on this warp ranks above those that have not asked for it.
void rank_first();

// Holds `data` back until someone waits for the barrier's phase.
void load_through(u64* barrier, u32 offset, std::vector<char> data);

// Whether such a load is on its way to each 128 bytes of shared memory.
extern bool is_loading[kMaxSharedBytes / 128];

// Where the swizzle puts the byte at this offset in shared memory.
inline u32 swizzle(u32 offset, u32 slab_bytes = 128) { return offset ^ (offset >> 7) % (slab_bytes / 16) << 4; }

// At the start of a block, or of a warp.
void reset_barriers();
void reset_mbarriers();
void reset_copies();
void reset_wgmma();

// At their end.
void check_loads_landed();
void check_wgmma_retired();

}  // namespace emulator
