// cp.async: a thread's own copies to shared memory. One poisons its destination when it is issued, and lands at
// the last moment that it may.
#include "runtime.h"

namespace emulator {
namespace {

constexpr u32 kCapacity = 512;
struct Queue { u32 begin, end, group; };
Queue queues[kMaxThreads];
Copy copies[kMaxThreads][kCapacity + 3];  // the padding spreads the threads over the cache

// Sizes that the compiler knows need no call.
void store(void* to, const u32* words, int bytes) {
  bytes == 16 ? memcpy(to, words, 16) : bytes == 8 ? memcpy(to, words, 8) : memcpy(to, words, 4);
}

}  // namespace

void start_copy(Copy& copy, void* to, const char* source, int bytes, bool wanted) {
  if ((u64(to) | u64(source)) & (bytes - 1)) fail("a misaligned copy");
  shared_offset(to, bytes);
  copy = {to, {}, u32(bytes), queues[current.index].group};
  for (int i = 0; i < bytes / 4; ++i) copy.data[i] = reinterpret_cast<const volatile u32*>(source)[i] * wanted;
  constexpr u32 kPoison[] = {~0u, ~0u, ~0u, ~0u};
  store(to, kPoison, bytes);
}

void flush_copy(const Copy& copy) {
  Queue& queue = queues[current.index];
  if (queue.end - queue.begin == kCapacity) fail("too many copies in flight");
  copies[current.index][queue.end++ % kCapacity] = copy;
}

void commit_copies() { ++queues[current.index].group; }

void wait_for_copies(int pending) {
  Queue& queue = queues[current.index];
  for (; queue.begin != queue.end; ++queue.begin) {
    const Copy& copy = copies[current.index][queue.begin % kCapacity];
    if (copy.group + pending >= queue.group) break;
    store(copy.to, copy.data, copy.bytes);
  }
}

void reset_copies() { memset(queues + current.index, 0, block.lanes * sizeof(Queue)); }

}  // namespace emulator
