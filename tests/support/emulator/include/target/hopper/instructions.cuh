// What sm_90a adds.
#pragma once
#include "target/nvidia/instructions.cuh"

namespace rtc {

using emulator::wgmma_commit, emulator::wgmma_fence;

template <int kCount> void warpgroup_reg_dealloc() {}
template <int kCount> void warpgroup_reg_alloc() {}
inline bool elect_one() { return thread_index() % 32 == 0; }
inline void fence_async_proxy() {}
inline void prefetch_tensor_map(const TensorMap&) {}
inline void tma_prefetch(const TensorMap&, int, int, int, int) {}
inline void fence_operand(float&) {}
inline void fence_operand(u32&) {}

inline void named_barrier_arrive(int id, int warps) { emulator::named_barrier_arrive(id, warps, false); }

struct Mbarrier {
  u64 state;

  void init(int arrivals) { emulator::mbarrier_init(&state, arrivals); }
  void arrive() { emulator::mbarrier_arrive(&state, 0); }
  void arrive_expect_tx(int bytes) { emulator::mbarrier_arrive(&state, bytes); }
  void wait(u32 parity) { emulator::mbarrier_wait(&state, parity); }
};

inline void tma_load(void* smem, const TensorMap& map, Mbarrier& barrier, int x, int y, int z, int w, bool = false) {
  emulator::tma_load(smem, &map, &barrier.state, x, y, z, w);
}

inline void tma_add_floats(char* to, const void* smem, u32 bytes, bool) {
  emulator::shared_offset(smem, bytes);
  for (u32 byte = 0; byte < bytes; byte += 16) atomic_add_floats(to + byte, static_cast<const float*>(smem) + byte / 4);
}

template <bool kTransposed>
void stmatrix(const u32 (&r)[4], void* smem_row) {
  u32 rows[4];
  for (int i = 0; i < 4; ++i) rows[i] = kTransposed ? movmatrix(r[i]) : r[i];
  emulator::stmatrix(rows, smem_row);
}

template <int kPending> void wgmma_wait() { emulator::wgmma_wait(kPending); }

template <int kWidth>
struct Wgmma {
  static_assert(kWidth % 8 == 0 && kWidth >= 16 && kWidth <= 256);

  template <Dtype kType, bool kTransposed, bool kTransposedA = false>
  static constexpr emulator::WgmmaForm form() {
    static_assert(!(kTransposed || kTransposedA) || kType != Dtype::fp8_e4m3, "8-bit wgmma cannot transpose");
    return {emulated_format<kType>(), kWidth, kTransposed, kTransposedA};
  }

  template <Dtype kType, bool kTransposed, bool kTransposedA = false>
  static void start(float* c, u64 a, u64 b, bool accumulates) {
    emulator::wgmma_start(form<kType, kTransposed, kTransposedA>(), c, nullptr, a, b, accumulates);
  }

  // `a` is read again at the wait, to see that it has not changed, so it must not be a temporary.
  template <Dtype kType, bool kTransposed>
  static void start(float* c, const u32 (&a)[4], u64 b, bool accumulates) {
    emulator::wgmma_start(form<kType, kTransposed>(), c, a, 0, b, accumulates);
  }
};

}  // namespace rtc
