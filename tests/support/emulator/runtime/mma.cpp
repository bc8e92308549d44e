// The matrix instructions of one warp. test_emulator.py checks their layouts against the published ones.
#include "product.h"

namespace emulator {
namespace {

struct MmaSync {
  Format format;
  float* c;
  const u32 *a, *b;

  static void run(const MmaSync* lanes) {
    Left a;
    u32 b[8 * 8];
    Column c[8];
    for (int l = 0; l < 32; ++l) {
      for (int j = 0; j < 4; ++j) a.of_lane(l, j) = lanes[l].a[j];
      for (int j = 0; j < 2; ++j) b[l / 4 * 8 + j * 4 + l % 4] = lanes[l].b[j];
      for (int i = 0; i < 4; ++i) accumulator(c, l, i) = lanes[l].c[i];
    }
    multiply(lanes->format, c, a, b, 8);
    for (int l = 0; l < 32; ++l)
      for (int i = 0; i < 4; ++i) lanes[l].c[i] = accumulator(c, l, i);
  }
};

struct Mfma {
  Format format;
  bool flushes_subnormals;  // gfx90a reads them as zero
  float* c;
  const u32 *a, *b;

  static void run(const Mfma* lanes) {
    const u32 exponent = lanes->format == Format::fp16 ? 0x7c00 : 0x7f80;
    const auto operand = [&](u32 pair) {
      if (!lanes->flushes_subnormals) return pair;
      return (pair & exponent ? pair & 0xffff : 0) | (pair >> 16 & exponent ? pair & 0xffff0000 : 0);
    };
    Left a;
    u32 b[16 * 8];
    Column c[16];
    const auto accumulators = [&](int l) { return reinterpret_cast<float*>(c + l % 16) + l / 16 * 4; };
    for (int l = 0; l < 64; ++l) {
      for (int j = 0; j < 2; ++j) {
        a.words[l / 16 * 2 + j][l % 16] = operand(lanes[l].a[j]);
        b[l % 16 * 8 + l / 16 * 2 + j] = operand(lanes[l].b[j]);
      }
      memcpy(accumulators(l), lanes[l].c, 16);
    }
    multiply(lanes->format, c, a, b, 16);
    for (int l = 0; l < 64; ++l) memcpy(lanes[l].c, accumulators(l), 16);
  }
};

struct Wmma {
  Format format;
  int registers;  // of an operand: 8 on RDNA 3, and 4 on RDNA 4
  float* c;
  const u32 *a, *b;

  static void run(const Wmma* lanes) {
    const bool is_replicated = lanes->registers == 8;
    Left a;
    u32 b[16 * 8];
    Column c[16];
    const auto accumulator = [&](int l, int i) -> float& {
      return reinterpret_cast<float*>(c + l % 16)[is_replicated ? 2 * i + l / 16 : l / 16 * 8 + i];
    };
    for (int l = 0; l < 32; ++l) {
      for (int j = 0; j < lanes->registers; ++j) {
        const int word = is_replicated ? j : j / 2 * 4 + l / 16 * 2 + j % 2;
        if (is_replicated && (lanes[l].a[j] != lanes[l ^ 16].a[j] || lanes[l].b[j] != lanes[l ^ 16].b[j]))
          fail("the two halves of a warp pass different operands to WMMA");
        a.words[word][l % 16] = lanes[l].a[j];
        b[l % 16 * 8 + word] = lanes[l].b[j];
      }
      for (int i = 0; i < 8; ++i) accumulator(l, i) = lanes[l].c[i];
    }
    multiply(lanes->format, c, a, b, 16);
    for (int l = 0; l < 32; ++l)
      for (int i = 0; i < 8; ++i) lanes[l].c[i] = accumulator(l, i);
  }
};

}  // namespace

void mma_sync(Format format, float* c, const u32* a, const u32* b) { run_collective(MmaSync{format, c, a, b}); }

void mfma(Format format, float* c, const u32* a, const u32* b, bool flushes_subnormals) {
  run_collective(Mfma{format, flushes_subnormals, c, a, b});
}

void wmma(Format format, float* c, const u32* a, const u32* b, int registers) {
  run_collective(Wmma{format, registers, c, a, b});
}

}  // namespace emulator
