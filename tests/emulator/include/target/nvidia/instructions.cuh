// NVIDIA's matrix instructions, with the fragment layouts of the PTX ISA.
#pragma once
#define RTC_EMULATED_LANES 32
#include "common.cuh"

namespace rtc {

template <bool kTransposed>
struct Ldmatrix {
  const u16* row;
  u32 r[4];
  static void run(Ldmatrix* const* lanes) {
    for (int l = 0; l < 32; ++l)
      for (int matrix = 0; matrix < 4; ++matrix) {
        const auto unit = [&](int col) -> u32 {
          return kTransposed ? lanes[8 * matrix + col]->row[l / 4] : lanes[8 * matrix + l / 4]->row[col];
        };
        lanes[l]->r[matrix] = unit(l % 4 * 2) | unit(l % 4 * 2 + 1) << 16;
      }
  }
};

template <bool kTransposed>
void ldmatrix(u32 (&r)[4], const void* smem_row) {
  if (u64(smem_row) % 16) emulator::fail("a misaligned ldmatrix");
  __builtin_memcpy(r, collective(Ldmatrix<kTransposed>{static_cast<const u16*>(smem_row)}).r, sizeof r);
}

struct Movmatrix {
  u32 pair, result;
  static void run(Movmatrix* const* lanes) {
    const auto unit = [&](int row, int col) { return lanes[4 * row + col / 2]->pair >> col % 2 * 16 & 0xffff; };
    for (int l = 0; l < 32; ++l) lanes[l]->result = unit(l % 4 * 2, l / 4) | unit(l % 4 * 2 + 1, l / 4) << 16;
  }
};
inline u32 movmatrix(u32 pair) { return collective(Movmatrix{pair}).result; }

template <Dtype kType>
struct MmaSync {
  float* c;
  const u32 *a, *b;
  static void run(MmaSync* const* lanes) {
    float a[16][16], b[16][8];
    for (int l = 0; l < 32; ++l) {
      const int g = l / 4, t = l % 4;
      for (int e = 0; e < 8; ++e) a[g + e / 2 % 2 * 8][e / 4 * 8 + 2 * t + e % 2] = element<kType>(lanes[l]->a, e);
      for (int e = 0; e < 4; ++e) b[e / 2 * 8 + 2 * t + e % 2][g] = element<kType>(lanes[l]->b, e);
    }
    for (int l = 0; l < 32; ++l)
      for (int i = 0; i < 4; ++i) {
        double sum = lanes[l]->c[i];
        for (int k = 0; k < 16; ++k) sum += a[l / 4 + i / 2 * 8][k] * b[k][l % 4 * 2 + i % 2];
        lanes[l]->c[i] = sum;
      }
  }
};

template <Dtype kType>
void mma_m16n8k16(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) { collective(MmaSync<kType>{c, a, b}); }

}  // namespace rtc
