// Runs a kernel on the CPU: one block at a time, with one fiber per thread.
//
// A lane runs until it reaches a collective. When all lanes wait at the same one, it is carried out
// once for the warp. A warp runs until it must wait, or until its arrival at a barrier frees a warp
// of higher rank. Lanes and warps are thus as far out of step as they can be, and a missing sync
// gives wrong numbers.
//
// Warps that issue TMA loads rank first, so that a tile is overwritten the moment it is released.
// Otherwise the first warp ranks highest in even blocks, and the last in odd ones.
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include "fiber.h"
#include "runtime.h"

namespace emulator {

Thread current;
Block block;

namespace {

struct Warp {
  bool started, returned, ranks_first, offers_yield;
  void (*collective)();           // the one that the lanes wait at, until it is carried out
  std::function<bool()> is_over;  // empty unless the warp waits
  std::function<std::string()> reason;

  bool can_go_on() const { return !returned && (!is_over || is_over()); }
};

Warp warps[kMaxWarps], *running;
Context scheduler, fibers[kMaxThreads];
alignas(64) char stacks[kMaxThreads][kStackBytes];
alignas(64) char params[4096];
void (*kernel)(const void*);
sigjmp_buf escape;
char message[8192];

void run_thread() {
  kernel(params);
  rendezvous(nullptr);
}

void select_lane_0() {
  current.lane = 0;
  current.index = (running - warps) * block.lanes;
}

void run_warp(Warp& warp) {
  running = &warp;
  select_lane_0();
  if (!warp.started) {
    warp.started = true;
    for (int t = current.index; t < current.index + block.lanes; ++t) prepare(fibers[t], stacks[t], run_thread);
    reset_copies();
    reset_wgmma();
  }
  warp.offers_yield = false;
  do {
    warp.is_over = nullptr;
    if (!warp.collective) {
      emulator_switch(&scheduler, &fibers[current.index]);
      select_lane_0();
    }
    if (!warp.collective) {
      check_wgmma_retired();
      warp.returned = true;
      --block.unfinished_warps;
    } else if (!warp.offers_yield) {
      warp.collective();
      warp.collective = nullptr;
    }
  } while (!warp.offers_yield && warp.can_go_on());
}

Warp& next_warp(int count) {
  for (const bool ranks_first : {true, false})
    for (int i = 0; i < count; ++i) {
      Warp& warp = warps[current.block % 2 ? count - 1 - i : i];
      if (warp.ranks_first == ranks_first && warp.can_go_on()) return warp;
    }
  int size = snprintf(message, sizeof message, "a deadlock, in block %u", current.block);
  for (int w = 0; w < count; ++w)
    if (!warps[w].returned)
      size += sprintf(message + size, "\n  warp %d waits for %.200s", w, warps[w].reason().c_str());
  siglongjmp(escape, 1);
}

// Shared memory starts as NaN. Its alignment leaves a gap before the guard page, where only writes are noticed,
// unless AddressSanitizer watches it.
void run_block(int count) {
#ifdef __SANITIZE_ADDRESS__
  const u32 gap = 0;
#else
  const u32 gap = -u64(current.shared + block.shared_bytes) % 1024;
#endif
  memset(current.shared, 0xff, block.shared_bytes + gap);
  reset_barriers();
  reset_mbarriers();
  for (int w = 0; w < count; ++w) warps[w] = {};
  for (block.unfinished_warps = count; block.unfinished_warps;) run_warp(next_warp(count));
  check_loads_landed();
  for (u32 at = block.shared_bytes; at < block.shared_bytes + gap; ++at)
    if (current.shared[at] != char(0xff)) fail("some thread wrote out of bounds, to shared byte %u", at);
}

void on_signal(int number) {
  fail(number == SIGSEGV ? "an access out of bounds" : number == SIGFPE ? "a division by zero" : "a misaligned access");
}

}  // namespace

void rendezvous(void (*collective)()) {
  if (current.lane == 0) running->collective = collective;
  if (running->collective != collective) fail("the lanes of a warp are not at the same collective");
  Context* const mine = &fibers[current.index++];
  emulator_switch(mine, ++current.lane == block.lanes ? &scheduler : mine + 1);
}

void suspend(std::function<bool()> is_over, std::function<std::string()> reason) {
  running->is_over = std::move(is_over);
  running->reason = std::move(reason);
}

void offer_yield() { running->offers_yield = true; }
void rank_first() { running->ranks_first = true; }

u32 shared_offset(const void* at, u64 bytes) {
  const u64 offset = u64(at) - u64(current.shared);
  if (offset > block.shared_bytes || bytes > block.shared_bytes - offset)
    fail("an address out of bounds of shared memory");
  return offset;
}

std::string text(const char* format, ...) {
  char line[256];
  va_list values;
  va_start(values, format);
  vsnprintf(line, sizeof line, format, values);
  va_end(values);
  return line;
}

void fail(const char* format, ...) {
  va_list values;
  va_start(values, format);
  const int size = vsprintf(message, format, values);
  va_end(values);
  sprintf(message + size, ", in block %u, thread %d", current.block, current.index);
  siglongjmp(escape, 1);
}

// Returns null, or what went wrong.
extern "C" const char* launch(void (*entry)(const void*), const void* host_params, int params_bytes, u32 blocks,
                              int warp_count, int lanes, char* shared, u32 shared_bytes) {
  if (warp_count * lanes > kMaxThreads || shared_bytes > kMaxSharedBytes) return "a block is too large";
  constexpr int kSignals[] = {SIGSEGV, SIGFPE, SIGILL, SIGTRAP};
  struct sigaction handler = {}, saved[4];
  handler.sa_handler = on_signal;
  for (int i = 0; i < 4; ++i) sigaction(kSignals[i], &handler, &saved[i]);
  kernel = entry;
  memcpy(params, host_params, params_bytes);  // tensor maps need more alignment than the host's buffer has
  block = {lanes, 0, shared_bytes};
  current.shared = shared;
  message[0] = 0;
  if (!sigsetjmp(escape, 1))
    for (current.block = blocks; current.block-- > 0;) run_block(warp_count);  // backwards: no order is promised
  for (int i = 0; i < 4; ++i) sigaction(kSignals[i], &saved[i], nullptr);
#ifdef __SANITIZE_ADDRESS__
  if (message[0]) __asan_unpoison_memory_region(stacks, sizeof stacks);  // frames that never returned
#endif
  return message[0] ? message : nullptr;
}

}  // namespace emulator
