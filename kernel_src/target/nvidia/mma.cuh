// The matrix product on mma.sync m16n8k16, or on Turing two m16n8k8.
#pragma once
#include "target/nvidia/instructions.cuh"

namespace rtc {

RTC_FN int lane() { return thread_index() % kLanes; }

template <Dtype kType>
RTC_FN void mma_sync(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  static_assert(kMultipliesBf16 || kType == Dtype::fp16);
  if constexpr (kMultipliesBf16) mma_m16n8k16<kType>(c, a, b);
  else mma_m16n8k8(c, a[0], a[1], b[0]), mma_m16n8k8(c, a[2], a[3], b[1]);
}

struct Mma {
  static constexpr int kCols = 8;
  static constexpr int kLaneCols = 2;          // columns of C that one lane holds
  static constexpr int kReduceMask = 0b11100;  // lanes that differ only in these bits hold the same columns
  static constexpr int kValues = 4;
  static constexpr int kAdjacentRows = 1;      // a lane's rows come in groups of this many consecutive ones
  static constexpr bool kKeepsSubnormals = true;  // of fp16 operands

  struct A { u32 r[4]; };
  struct B { u32 r[2]; };
  struct C { float v[kValues]; };

  // C::v[i] is the element at row(i) and col(lane_col(i)).
  static RTC_FN int row(int i) { return lane() / 4 + i / 2 * 8; }
  static RTC_FN constexpr int lane_row(int i) { return i / 2; }  // index among the lane's own rows
  static RTC_FN constexpr int lane_col(int i) { return i % 2; }
  static RTC_FN int col(int lane_col) { return lane() % 4 * 2 + lane_col; }

  // B::r[i] holds rows b_row(i) and the next, of column b_col().
  static RTC_FN int b_row(int i) { return lane() % 4 * 2 + i * 8; }
  static RTC_FN int b_col() { return lane() / 4; }

  // The A fragment of the 16 x 16 elements of 16 bits that start at (row, byte) of a shared tile.
  template <class Tile>
  static RTC_FN A load(const Tile& tile, int row, int byte) {
    A a;
    ldmatrix<false>(a.r, tile.at(row + lane() % 16, byte + lane() / 16 * 16));
    return a;
  }

  template <class Tile>
  static RTC_FN A load_transposed(const Tile& tile, int row, int byte) {
    A a;
    ldmatrix<true>(a.r, tile.at(row + lane() % 8 + lane() / 16 * 8, byte + lane() / 8 % 2 * 16));
    return a;
  }

  // An accumulator fragment, rounded to kType, as the B operand of the next product.
  template <Dtype kType>
  static RTC_FN B to_b(const C& c) {
    return {{movmatrix(pack<kType>(c.v[0], c.v[1])), movmatrix(pack<kType>(c.v[2], c.v[3]))}};
  }

  template <Dtype kType>
  static RTC_FN void accumulate(C& c, const A& a, const B& b) { mma_sync<kType>(c.v, a.r, b.r); }
};

// Two mma.sync with their operands swapped, so that B here is the hardware's A. An accumulator fragment is then the
// next product's B operand with no data movement, and has the layout of wgmma's accumulators.
struct WideMma {
  static constexpr int kLaneCols = 2;
  static constexpr int kReduceMask = 0b00011;
  static constexpr int kValues = 8;
  static constexpr int kAdjacentRows = 2;  // consecutive rows of a lane; the four lanes of a column alternate

  struct A { u32 r[4]; };
  struct B { u32 r[4]; };
  struct C { float v[kValues]; };

  static RTC_FN int row(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }
  static RTC_FN constexpr int lane_row(int i) { return i / 4 * 2 + i % 2; }
  static RTC_FN constexpr int lane_col(int i) { return i / 2 % 2; }
  static RTC_FN int col(int lane_col) { return lane() / 4 + lane_col * 8; }

  template <class Tile>
  static RTC_FN A load(const Tile& tile, int row, int byte) {
    A a;
    ldmatrix<false>(a.r, tile.in_block(row, byte, lane() % 8 + lane() / 16 * 8, lane() / 8 % 2 * 16));
    return a;
  }

  template <class Tile>
  static RTC_FN A load_transposed(const Tile& tile, int row, int byte) {
    A a;
    ldmatrix<true>(a.r, tile.in_block(row, byte, lane() % 16, lane() / 16 * 16));
    return a;
  }

  // From a tile whose rows are B's columns.
  template <class Tile>
  static RTC_FN B load_b(const Tile& tile, int row, int byte) {
    B b;
    ldmatrix<false>(b.r, tile.in_block(row, byte, lane() % 16, lane() / 16 * 16));
    return b;
  }

  // From a tile whose rows are B's rows.
  template <class Tile>
  static RTC_FN B load_b_transposed(const Tile& tile, int row, int byte) {
    B b;
    ldmatrix<true>(b.r, tile.in_block(row, byte, lane() % 8 + lane() / 16 * 8, lane() / 8 % 2 * 16));
    return b;
  }

  template <Dtype kType>
  static RTC_FN B to_b(const C& c) {
    const auto pair = [&](int i) { return pack<kType>(c.v[i], c.v[i + 1]); };
    return {{pair(0), pair(2), pair(4), pair(6)}};
  }

  // Takes a lane's 16-bit values of one column of 32 rows. Afterwards the n-th lane of that column holds rows 8 n to 8
  // n + 7, which are one 16-byte store. It takes two rounds because Hopper's tiles leave no more shared memory.
  using Scratch = Vector<u32, 4>[16];
  static RTC_FN void exchange_for_store(Vector<u32, 4>& words, Scratch& scratch) {
    const auto slot = [&](int matrix, int row) { return scratch + 8 * matrix + (row ^ 4 * matrix); };
    const Vector<u32, 4> mine = words;
#pragma unroll
    for (int round = 0; round < 2; ++round) {
      sync_warp();
      if (lane() / 2 % 2 == round) *slot(lane() % 2, lane() / 4) = mine;
      sync_warp();
      ldmatrix(words[2 * round], words[2 * round + 1], slot(lane() / 8 % 2, lane() % 8));
    }
  }

  template <Dtype kType>
  static RTC_FN void accumulate(C& c, const A& a, const B& b) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 rows[2] = {a.r[2 * half], a.r[2 * half + 1]};
      mma_sync<kType>(*reinterpret_cast<float(*)[4]>(c.v + 4 * half), b.r, rows);
    }
  }
};

}  // namespace rtc
