// AMD's matrix instruction. test_emulator.py checks its layout against AMD's published tables.
#pragma once
#define RTC_EMULATED_LANES 64
#include "common.cuh"

namespace rtc {

template <Dtype kType>
struct Mfma {
  float* c;
  const u32 *a, *b;

  // gfx90a reads subnormal operands as zero.
  static float operand(const u32* registers, int e) {
    const float x = element<kType>(registers, e);
    return fabsf(x) < (kType == Dtype::fp16 ? 0x1p-14f : 0x1p-126f) && FLUSHES_SUBNORMALS ? 0 : x;
  }

  static void run(Mfma* const* lanes) {
    float a[16][16], b[16][16];
    for (int l = 0; l < 64; ++l)
      for (int e = 0; e < 4; ++e) {
        a[l % 16][l / 16 * 4 + e] = operand(lanes[l]->a, e);
        b[l / 16 * 4 + e][l % 16] = operand(lanes[l]->b, e);
      }
    for (int l = 0; l < 64; ++l)
      for (int e = 0; e < 4; ++e) {
        double sum = lanes[l]->c[e];
        for (int k = 0; k < 16; ++k) sum += a[l / 16 * 4 + e][k] * b[k][l % 16];
        lanes[l]->c[e] = sum;
      }
  }
};

template <Dtype kType>
void mfma_16x16x16(float (&c)[4], const u32 (&a)[2], const u32 (&b)[2]) { collective(Mfma<kType>{c, a, b}); }

}  // namespace rtc
