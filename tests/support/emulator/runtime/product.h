// The arithmetic of every matrix instruction: c[16][width] += a[16][32 bytes] b[32 bytes][width].
// A vector holds one column of all 16 rows, so b is only ever broadcast, and may lie either way round.
#pragma once
#include "runtime.h"

namespace emulator {

using Column = float __attribute__((vector_size(64)));
using Words = u32 __attribute__((vector_size(64)));

constexpr int kMaxWidth = 256;

struct Left {
  u32 words[8][16];  // [word of the row][row]

  // From the four registers of a lane, in NVIDIA's layout.
  u32& of_lane(int lane, int j) { return words[j / 2 * 4 + lane % 4][lane / 4 + j % 2 * 8]; }
};

// Accumulator i of a lane, in NVIDIA's layout.
inline float& accumulator(Column* c, int lane, int i) {
  return reinterpret_cast<float*>(c + i / 4 * 8 + lane % 4 * 2 + i % 2)[lane / 4 + i / 2 % 2 * 8];
}

// `b` is [width][32 bytes], or if transposed [16][width] of 16 bits. The width is a multiple of 8.
void multiply(Format format, Column* c, const Left& a, const u32* b, int width, bool transposed = false);

}  // namespace emulator
