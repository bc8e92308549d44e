// The matrix product on RDNA's WMMA 16x16x16, with 32 lanes.
//
// RDNA 4 divides the 16 values of k between the two halves of a warp. It does not give each half 8 consecutive ones,
// but A and B are divided alike, so they can be numbered that way.
//
// RDNA 3 (kReplicatedOperands) wants all 16 in both halves. A is loaded so, and B is completed just before it is used,
// which halves its registers. The halves get C's even and odd rows, so A's rows are reordered to give RDNA 4's layout.
#pragma once
#include "target/amd/layout.cuh"

namespace rtc {

struct Mma : ColumnLayout {
  static constexpr int kRegsA = kReplicatedOperands ? 8 : 4;
  struct A { u32 r[kRegsA]; };

  // A::r holds this row, from column a_col() on.
  static RTC_FN int a_row() { return kReplicatedOperands ? lane() % 2 * 8 + lane() % 16 / 2 : lane() % 16; }
  static RTC_FN int a_col() { return kReplicatedOperands ? 0 : lane() / 16 * 8; }

  template <class Tile>
  static RTC_FN A load(const Tile& tile, int row, int byte) {
    Vector<u32, 4> chunks[kRegsA / 4];
#pragma unroll
    for (int n = 0; n < kRegsA / 4; ++n)
      chunks[n] = read<Vector<u32, 4>>(tile.in_block(row, byte, a_row(), 2 * a_col() + 16 * n));
    return bit_cast<A>(chunks);
  }

  template <class Tile>
  static RTC_FN A load_transposed(const Tile& tile, int row, int byte) {
    const u32 column = 2 * for_addresses(a_row());
    u16 elements[2 * kRegsA];
#pragma unroll
    for (int i = 0; i < 2 * kRegsA; ++i)
      elements[i] = read<u16>(tile.in_block(row + i / 8 * 8, byte, a_col() + i % 8, column));
    return bit_cast<A>(elements);
  }

  template <Dtype kType>
  static RTC_FN void accumulate(C& c, const A& a, const B& b) {
    u32 whole[kRegsA];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if constexpr (kReplicatedOperands) {
        const u32 other = from_other_half(b.r[i]);
        whole[i] = lane() < 16 ? b.r[i] : other;
        whole[4 + i] = lane() < 16 ? other : b.r[i];
      } else {
        whole[i] = b.r[i];
      }
    wmma_16x16x16<kType>(c.v, a.r, whole);
  }
};

struct WideMma : Mma {
  template <class Tile>
  static RTC_FN B load_b_transposed(const Tile& tile, int row, int byte) {
    const u32 column = 2 * for_addresses(b_col());
    u16 elements[kValues];
#pragma unroll
    for (int i = 0; i < kValues; ++i) elements[i] = read<u16>(tile.in_block(row, byte, Mma::row(i), column));
    return bit_cast<B>(elements);
  }

  // Never called, since a lane's rows are one 16-byte store already.
  using Scratch = Vector<u32, 4>;
  static RTC_FN void exchange_for_store(Vector<u32, 4>&, Scratch&) {}
};

}  // namespace rtc
