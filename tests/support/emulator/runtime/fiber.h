// A fiber is a stack that can be left and resumed.
#pragma once
#include <stddef.h>
#include <ucontext.h>

namespace emulator {

// Not a power of two, or the same local of every lane would compete for one cache set.
constexpr size_t kStackBytes = (256 << 10) + 17 * 64;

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

inline void prepare(Context& context, char* stack, void (*entry)()) {
  void** top = reinterpret_cast<void**>(stack + kStackBytes);
  top[-2] = reinterpret_cast<void*>(entry);
  context.stack_pointer = top - 8;
}
#else
using Context = ucontext_t;
inline void emulator_switch(Context* from, Context* to) { swapcontext(from, to); }

inline void prepare(Context& context, char* stack, void (*entry)()) {
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, entry, 0);
}
#endif

}  // namespace emulator
