// What only NVIDIA has.
#pragma once
#include "common.cuh"

namespace rtc {

inline u32 shared_address(const void* smem) { return emulator::shared_offset(smem); }
inline void named_barrier_sync(int id, int warps) { emulator::named_barrier_arrive(id, warps, true); }

template <bool kTransposed>
void ldmatrix(u32 (&r)[4], const void* smem_row) { emulator::ldmatrix(r, smem_row, kTransposed); }

inline void ldmatrix(u32& first, u32& second, const void* smem_row) {
  u32 r[4];
  emulator::ldmatrix(r, smem_row, false);
  first = r[0], second = r[1];
}

inline u32 movmatrix(u32 pair) {
  emulator::movmatrix(pair);
  return pair;
}

// With the second half of k as zeros, m16n8k16 has the layout of m16n8k8.
inline void mma_m16n8k8(float (&c)[4], u32 a0, u32 a1, u32 b0) {
  const u32 a[4] = {a0, a1}, b[2] = {b0};
  emulator::mma_sync(emulator::Format::fp16, c, a, b);
}

template <Dtype kType>
void mma_m16n8k16(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  emulator::mma_sync(emulated_format<kType>(), c, a, b);
}

}  // namespace rtc
