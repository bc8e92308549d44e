// The matrix product on MFMA 16x16x16. The members mean what they do in nvidia/mma.cuh.
#pragma once
#include "target/amd/instructions.cuh"

namespace rtc {

constexpr int kLanes = 64;
RTC_FN int lane() { return thread_index() % kLanes; }

struct Mma {
  static constexpr int kCols = 16;
  static constexpr int kLaneCols = 1;
  static constexpr int kReduceMask = 0b110000;
  static constexpr int kValues = 4;
  static constexpr int kAdjacentRows = 4;
  static constexpr int kRegsA = 2;

  struct A { u32 r[kRegsA]; };
  struct B { u32 r[2]; };
  struct C { float v[kValues]; };

  static RTC_FN int row(int i) { return lane() / 16 * 4 + i; }
  static RTC_FN constexpr int lane_row(int i) { return i; }
  static RTC_FN constexpr int lane_col(int) { return 0; }
  static RTC_FN int col(int) { return lane() % 16; }

  static RTC_FN int b_row(int i) { return lane() / 16 * 4 + i * 2; }
  static RTC_FN int b_col() { return lane() % 16; }

  template <class Tile>
  static RTC_FN A load(const Tile& tile, int row, int byte) {
    const auto words = read<Vector<u32, 2>>(tile.in_block(row, byte, lane() % 16, lane() / 16 * 8));
    return {{words[0], words[1]}};
  }

  template <class Tile>
  static RTC_FN A load_transposed(const Tile& tile, int row, int byte) {
    const auto element = [&](int i) -> u32 {
      return read<u16>(tile.in_block(row, byte, lane() / 16 * 4 + i, lane() % 16 * 2));
    };
    return {{element(0) | element(1) << 16, element(2) | element(3) << 16}};
  }

  // C already has the layout of B.
  template <Dtype kType>
  static RTC_FN B to_b(const C& c) { return {{pack<kType>(c.v[0], c.v[1]), pack<kType>(c.v[2], c.v[3])}}; }

  template <Dtype kType>
  static RTC_FN void accumulate(C& c, const A& a, const B& b) { mfma_16x16x16<kType>(c.v, a.r, b.r); }
};

struct WideMma : Mma {
  template <class Tile>
  static RTC_FN B load_b(const Tile& tile, int row, int byte) { return bit_cast<B>(load(tile, row, byte)); }

  using Scratch = Vector<u32, 2>[8][16];
  static RTC_FN void exchange_for_store(Vector<u32, 4>& words, Scratch& scratch) {
    const int group = lane() / 16, column = lane() % 16;
    sync_warp();
    scratch[group][column] = {{words[0], words[1]}};
    scratch[4 + group][column] = {{words[2], words[3]}};
    sync_warp();
    const Vector<u32, 2> low = scratch[2 * group][column], high = scratch[2 * group + 1][column];
    words = {{low[0], low[1], high[0], high[1]}};
  }
};

}  // namespace rtc
