// What only AMD has.
#pragma once
#include "common.cuh"

namespace rtc {

inline void named_barrier_sync(int, int) { sync_block(); }

template <Dtype kType>
void mfma_16x16x16(float (&c)[4], const u32 (&a)[2], const u32 (&b)[2]) {
  emulator::mfma(emulated_format<kType>(), c, a, b, FLUSHES_SUBNORMALS);
}

}  // namespace rtc
