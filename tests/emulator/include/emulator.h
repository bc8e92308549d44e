// What the emulator's runtime offers to kernels, and what a GPU compiler would have predefined.
#pragma once

namespace emulator {

struct Thread {
  unsigned block;
  int index, lane;
  char* shared;
};
extern Thread current;

using Collective = void (*)(void* const* operands_by_lane);
void join(Collective collective, void* lane_operands);
[[noreturn]] void fail(const char* what);

}  // namespace emulator

#define __device__
#define __forceinline__ inline
extern "C" float fabsf(float) noexcept, fmaxf(float, float) noexcept, fminf(float, float) noexcept,
    rintf(float) noexcept, tanhf(float) noexcept;
