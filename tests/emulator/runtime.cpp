// Runs a kernel on the CPU: one warp at a time, with one fiber a lane.
//
// A lane runs until it meets a collective. When all lanes wait at the same one, it is carried out
// once for the warp. Lanes are thus as far out of step as they can be, and a missing sync gives
// wrong numbers.
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

#include "include/emulator.h"

namespace emulator {

Thread current;

namespace {

constexpr int kMaxLanes = 64;
constexpr size_t kStackBytes = 256 << 10;

#if defined(__x86_64__) && defined(__ELF__)
// Ten times as fast as swapcontext, which makes a system call.
struct Context { void* stack_pointer; };

extern "C" void emulator_switch(Context* from, Context* to);
asm(R"(
  .pushsection .text
emulator_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov (%rsi), %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax; jmp *%rax
  .popsection
)");

void prepare(Context& context, char* stack, void (*entry)()) {
  void** top = reinterpret_cast<void**>(stack + kStackBytes);
  top[-2] = reinterpret_cast<void*>(entry);
  context.stack_pointer = top - 8;
}
#else
using Context = ucontext_t;
void emulator_switch(Context* from, Context* to) { swapcontext(from, to); }

void prepare(Context& context, char* stack, void (*entry)()) {
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, entry, 0);
}
#endif

Context scheduler, fibers[kMaxLanes];
alignas(64) char stacks[kMaxLanes][kStackBytes];
Collective waiting_at[kMaxLanes];  // null once the lane has returned
void* operands[kMaxLanes];
void (*kernel)(const void*);
const void* params;
sigjmp_buf escape;
char message[256];

void run_lane() {
  kernel(params);
  waiting_at[current.lane] = nullptr;
  emulator_switch(&fibers[current.lane], &scheduler);
}

void run_warp(int warp, int lanes) {
  for (int lane = 0; lane < lanes; ++lane) prepare(fibers[lane], stacks[lane], run_lane);
  for (;;) {
    for (int lane = 0; lane < lanes; ++lane) {
      current.lane = lane;
      current.index = warp * lanes + lane;
      emulator_switch(&scheduler, &fibers[lane]);
      if (waiting_at[lane] != waiting_at[0]) fail("the lanes of a warp are not at the same collective");
    }
    if (!waiting_at[0]) return;
    waiting_at[0](operands);
  }
}

void on_signal(int number) {
  fail(number == SIGSEGV ? "an access out of bounds" : number == SIGFPE ? "a division by zero" : "a misaligned access");
}

}  // namespace

void join(Collective collective, void* lane_operands) {
  waiting_at[current.lane] = collective;
  operands[current.lane] = lane_operands;
  emulator_switch(&fibers[current.lane], &scheduler);
}

void fail(const char* what) {
  snprintf(message, sizeof message, "%s, in block %u, thread %d", what, current.block, current.index);
  siglongjmp(escape, 1);
}

// Returns null, or what went wrong. Shared memory starts as NaN in every block.
extern "C" const char* launch(void (*entry)(const void*), const void* entry_params, unsigned blocks, int warps,
                              int lanes, char* shared, size_t shared_bytes) {
  constexpr int kSignals[] = {SIGSEGV, SIGFPE, SIGILL, SIGTRAP};
  struct sigaction handler = {}, saved[4];
  handler.sa_handler = on_signal;
  for (int i = 0; i < 4; ++i) sigaction(kSignals[i], &handler, &saved[i]);
  kernel = entry;
  params = entry_params;
  current.shared = shared;
  message[0] = 0;
  if (!sigsetjmp(escape, 1))
    for (current.block = blocks; current.block-- > 0;) {  // backwards: no order is promised
      memset(shared, 0xff, shared_bytes);
      for (int warp = 0; warp < warps; ++warp) run_warp(warp, lanes);
    }
  for (int i = 0; i < 4; ++i) sigaction(kSignals[i], &saved[i], nullptr);
  return message[0] ? message : nullptr;
}

}  // namespace emulator
