// The matrix product on CDNA's MFMA 16x16x16, and on gfx950 also 16x16x32.
#pragma once
#include "target/amd/layout.cuh"

namespace rtc {

struct Mma : ColumnLayout {
  using A = B;

  template <class Tile>
  static RTC_FN A load(const Tile& tile, int row, int byte) { return load_b(tile, row, byte); }

  template <class Tile>
  static RTC_FN A load_transposed(const Tile& tile, int row, int byte) {
    if constexpr (kTransposingLoads) {
      return bit_cast<A>(ds_read_transposed(tile.in_block(row, byte, lane() / 4, lane() % 4 * 8)));
    } else {
      // Two neighbouring lanes read two rows each of both their columns, and exchange halves.
      const bool is_odd = lane() % 2;
      const auto word = [&](int i) {
        return read<u32>(tile.in_block(row, byte, lane() / 16 * 4 + 2 * is_odd + i, lane() % 16 / 2 * 4));
      };
      const u32 first = word(0), second = word(1);
      const u32 own = permute_bytes(first, second, is_odd ? 0x7632 : 0x5410);
      const u32 received = from_neighbour(permute_bytes(first, second, is_odd ? 0x5410 : 0x7632));
      return {{is_odd ? received : own, is_odd ? own : received}};
    }
  }

  template <Dtype kType>
  static RTC_FN void accumulate(C& c, const A& a, const B& b) { mfma_16x16x16<kType>(c.v, a.r, b.r); }
};

struct WideMma : Mma {
  template <class Tile>
  static RTC_FN B load_b_transposed(const Tile& tile, int row, int byte) { return load_transposed(tile, row, byte); }

  // Two fragments along k at once. That numbers k differently, but alike in A and B.
  using Mma::accumulate;
  template <Dtype kType>
  static RTC_FN void accumulate(C& c, const A (&a)[2], const B (&b)[2]) {
    mfma_16x16x32<kType>(c.v, {a[0].r[0], a[0].r[1], a[1].r[0], a[1].r[1]},
                         {b[0].r[0], b[0].r[1], b[1].r[0], b[1].r[1]});
  }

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
