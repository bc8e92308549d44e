// Collectives that move data between lanes, with the fragment layouts of the PTX ISA, and of AMD's Composable Kernel.
#include "runtime.h"

namespace emulator {
namespace {

struct SyncWarp {
  static void run(const SyncWarp*) {}
};

struct Shuffle {
  u32 *result, word, source;
  static void run(const Shuffle* lanes) {
    for (int l = 0; l < block.lanes; ++l) *lanes[l].result = lanes[lanes[l].source & (block.lanes - 1)].word;
  }
};

struct Ballot {
  u64* bits;
  static void run(const Ballot* lanes) {
    u64 bits = 0;
    for (int l = 0; l < block.lanes; ++l) bits |= *lanes[l].bits << l;
    for (int l = 0; l < block.lanes; ++l) *lanes[l].bits = bits;
  }
};

// An 8 x 8 matrix of 16-bit elements, of which lane l holds word l.
struct Matrix {
  u32 words[32];

  Matrix transposed() const {
    const auto element = [&](int row, int col) { return words[4 * row + col / 2] >> col % 2 * 16 & 0xffff; };
    Matrix result;
#pragma GCC unroll 32
    for (int l = 0; l < 32; ++l) result.words[l] = element(l % 4 * 2, l / 4) | element(l % 4 * 2 + 1, l / 4) << 16;
    return result;
  }
};

template <bool kTransposed>
struct Ldmatrix {
  u32* r;
  const void* row;
  static void run(const Ldmatrix* lanes) {
    for (int m = 0; m < 4; ++m) {
      Matrix matrix;
      for (int row = 0; row < 8; ++row) memcpy(matrix.words + 4 * row, lanes[8 * m + row].row, 16);
      if (kTransposed) matrix = matrix.transposed();
      for (int l = 0; l < 32; ++l) lanes[l].r[m] = matrix.words[l];
    }
  }
};

struct Stmatrix {
  const u32* r;
  void* row;
  static void run(const Stmatrix* lanes) {
    for (int m = 0; m < 4; ++m)
      for (int l = 0; l < 32; ++l) static_cast<u32*>(lanes[8 * m + l / 4].row)[l % 4] = lanes[l].r[m];
  }
};

struct Movmatrix {
  u32* pair;
  static void run(const Movmatrix* lanes) {
    Matrix matrix;
    for (int l = 0; l < 32; ++l) matrix.words[l] = *lanes[l].pair;
    matrix = matrix.transposed();
    for (int l = 0; l < 32; ++l) *lanes[l].pair = matrix.words[l];
  }
};

// Of gfx950.
struct DsReadTransposed {
  unsigned short* result;
  const unsigned short* elements;
  static void run(const DsReadTransposed* lanes) {
    for (int l = 0; l < 64; ++l)
      for (int row = 0; row < 4; ++row)
        lanes[l].result[row] = lanes[l / 16 * 16 + 4 * row + l % 16 / 4].elements[l % 4];
  }
};

}  // namespace

void sync_warp() { run_collective(SyncWarp{}); }
void shuffle(u32& word, u32 source) { run_collective(Shuffle{&word, word, source}); }
void ballot(u64& bits) { run_collective(Ballot{&bits}); }
void movmatrix(u32& pair) { run_collective(Movmatrix{&pair}); }

void ldmatrix(u32* r, const void* row, bool transposed) {
  if (shared_offset(row, 16) % 16) fail("a misaligned ldmatrix");
  transposed ? run_collective(Ldmatrix<true>{r, row}) : run_collective(Ldmatrix<false>{r, row});
}

void ds_read_transposed(u32* r, const void* elements) {
  if (shared_offset(elements, 8) % 8) fail("a misaligned transposing read");
  run_collective(DsReadTransposed{reinterpret_cast<unsigned short*>(r), static_cast<const unsigned short*>(elements)});
}

void stmatrix(const u32* r, void* row) {
  if (shared_offset(row, 16) % 16) fail("a misaligned stmatrix");
  run_collective(Stmatrix{r, row});
}

}  // namespace emulator
