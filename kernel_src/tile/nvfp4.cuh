// NVFP4 as matrix operands. It has e2m1 values, two to a byte, and an e4m3 scale for each group of 16 channels. The
// product of the two has six significant bits, so fp16 and bf16 hold it exactly.
#pragma once
#include "tile/shared_tile.cuh"

namespace rtc {

RTC_FN u32 multiply_fp16x2(u32 a, u32 b) { return fma_fp16x2(a, b, twice(0x8000)); }
RTC_FN constexpr u32 fp16x2_power_of_two(int exponent) { return twice((exponent + 15) << 10); }

// Word j has the values j and 4 + j of eight, as fp16 and 2^14 times too small. The sign moves to the top of a half,
// and the other three bits to either side of the end of its exponent, where e2m1's subnormal is fp16's.
RTC_FN Vector<u32, 4> widen_e2m1(u32 eight) {
  constexpr u32 kKept = twice(0x8e00);
  // 2 n + 0x70 moves a low nibble n up by one bit, and carries its sign to the top of the byte. It is computed from
  // 15 - n, since ptxas would do a multiplication by 2 on the ALU, which the masks keep busy.
  const u32 even = 0x8e8e8e8e + select_bits(eight, 0, 0x0f0f0f0f) * u32(-2);
  const u32 odd = select_bits(0x80808080, eight, eight >> 3);
  return {{even << 8 & kKept, odd << 8 & kKept, even & kKept, odd & kKept}};
}

// Scale n of a word, in both halves.
RTC_FN u32 group_scale(u32 four, int n) {
  if constexpr (kWidensE4m3) return permute_bytes(e4m3_to_fp16x2(four, n / 2), 0, n % 2 ? 0x3232 : 0x1010);
  else return widen<Dtype::fp8_e4m3, 0>(permute_bytes(four, 0, 0x101 * n));
}

// Eight values under one `group_scale`, in order.
template <Dtype kWide>
RTC_FN Vector<u32, 4> widen_nvfp4(u32 eight, u32 scale) {
  const auto x = map<u32>(widen_e2m1(eight), [&](u32 small) {
    return multiply_fp16x2(multiply_fp16x2(small, fp16x2_power_of_two(14)), scale);
  });
  const auto pair = [](u32 first, u32 second, int half) {
    if constexpr (kWide == Dtype::fp16) return permute_bytes(first, second, half ? 0x7632 : 0x5410);
    const auto as_float = [&](u32 both) { return bit_cast<u32>(fp16_to_float(both >> 16 * half)); };
    return permute_bytes(as_float(first), as_float(second), 0x7632);
  };
  return {{pair(x[0], x[1], 0), pair(x[2], x[3], 0), pair(x[0], x[1], 1), pair(x[2], x[3], 1)}};
}

// Decode's operands stay too small by this factor, which saves it a multiplication. They are still exact, since the
// least one is fp16's least subnormal. A target that may flush subnormals gets the true values.
constexpr float kNvfp4Unit = Mma::kKeepsSubnormals ? 0x1p14f : 1;

// The scales of a tile that stays in NVFP4, as the cache has them. Lane r copies and reads those of row r.
template <int kRows, int kWidth>
struct StoredScales {
  static constexpr int kWords = kWidth / 64, kPieceWords = kWords % 2 ? 1 : 2, kPieces = kWords / kPieceWords;
  using Piece = Vector<u32, kPieceWords>;

  Piece pieces[kPieces][kRows];

  struct Copies {
    AsyncCopy<sizeof(Piece)> of_piece[kPieces];

    RTC_FN void start(StoredScales& to, const char* scales) {
      if (lane() >= kRows) return;
#pragma unroll
      for (int n = 0; n < kPieces; ++n) of_piece[n].start(&to.pieces[n][lane()], scales + sizeof(Piece) * n, true);
    }

    RTC_FN void flush() const {
      if (lane() >= kRows) return;
#pragma unroll
      for (int n = 0; n < kPieces; ++n) of_piece[n].flush();
    }
  };

  struct Row { u32 words[kWords]; };

  RTC_FN Row own_row() const {
    Row row = {};
    if (lane() >= kRows) return row;
#pragma unroll
    for (int n = 0; n < kPieces; ++n) {
      const Piece piece = pieces[n][lane()];
#pragma unroll
      for (int i = 0; i < kPieceWords; ++i) row.words[kPieceWords * n + i] = piece[i];
    }
    return row;
  }
};

// Those scales as fp16. Each is repeated for the four 16-bit elements that hold its group, so that the same operand
// load gives a lane the values and their scales.
template <int kRows, int kWidth>
struct ScaleTile : SharedTile<Dtype::fp16, kRows, kWidth / 4, (kWidth > 128 ? 128 : 64)> {
  RTC_FN void expand(const typename StoredScales<kRows, kWidth>::Row& row) {
    if (lane() >= kRows) return;
#pragma unroll
    for (int step = 0; step < kWidth / 64; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto scale = [&](int n) { return group_scale(row.words[step], 2 * half + n); };
        write(this->at(lane(), 32 * step + 16 * half), Vector<u32, 4>{{scale(0), scale(0), scale(1), scale(1)}});
      }
    }
  }
};

// for_each_fragment of such a tile.
template <bool kTransposed, class Tile, class Scales, class Use>
RTC_FN void for_each_scaled_fragment(const Tile& tile, const Scales& scales, int row, Use use) {
#pragma unroll
  for (int step = 0; step < Tile::kSteps; ++step) {
    const Mma::A raw = load_operand<kTransposed>(tile, row, 32 * step);
    const Mma::A factors = load_operand<kTransposed>(scales, row, 32 * step);
    Mma::A fragments[4];
#pragma unroll
    for (int i = 0; i < int(sizeof(raw) / 4); ++i) {
      Vector<u32, 4> values = widen_e2m1(raw.r[i]);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (kNvfp4Unit == 1) values[j] = multiply_fp16x2(values[j], fp16x2_power_of_two(14));
        fragments[j].r[i] = multiply_fp16x2(values[j], factors.r[i]);
      }
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) use(4 * step + j, fragments[j]);
  }
}

// A row of a cache. Only NVFP4 has `scales`.
struct StoredRow {
  const char *values, *scales;

  RTC_FN operator const char*() const { return values; }
};

// SharedTile::Fill for a 16-bit tile whose rows are stored in NVFP4. A lane takes 64 channels of a row at a time, which
// are 32 bytes of values and 4 of scales, and become one slab.
template <class Tile, int kCount>
struct Nvfp4Fill {
  static constexpr int kRowLanes = kLanes / kCount < Tile::kSlabs ? kLanes / kCount : Tile::kSlabs;
  static constexpr int kPasses = (Tile::kSlabs + kRowLanes - 1) / kRowLanes;

  struct Staging {
    Vector<u32, 4> values[kPasses][2][kCount * kRowLanes];
    u32 scales[kPasses][kCount * kRowLanes];
  };

  AsyncCopy<16> value_copies[kPasses][2];
  AsyncCopy<4> scale_copies[kPasses];
  u32 this_lane = lane();

  RTC_FN int row() const { return this_lane % kCount; }
  RTC_FN int slab(int pass) const { return pass * kRowLanes + this_lane / kCount; }
  RTC_FN bool has(int pass) const { return this_lane < kCount * kRowLanes && slab(pass) < Tile::kSlabs; }

  // Where the two chunks of values land, and as chunk 2 the scales.
  RTC_FN char* place(Tile& tile, int first, int pass, int chunk) const {
    return tile.at(first + row(), 128 * slab(pass) + 16 * chunk);
  }

  RTC_FN char* place(Staging& staging, int, int pass, int chunk) const {
    return chunk < 2 ? (char*)&staging.values[pass][chunk][this_lane] : (char*)&staging.scales[pass][this_lane];
  }

  template <class To>
  RTC_FN void start(To& to, int first, StoredRow of_lane, Range wanted) {
    const StoredRow from = {shuffle(of_lane.values, row()), shuffle(of_lane.scales, row())};
    const bool is_wanted = wanted.contains(row());
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (!has(pass)) return;
#pragma unroll
      for (int n = 0; n < 2; ++n)
        value_copies[pass][n].start(place(to, first, pass, n), from.values + 32 * slab(pass) + 16 * n, is_wanted);
      scale_copies[pass].start(place(to, first, pass, 2), from.scales + 4 * slab(pass), is_wanted);
    }
  }

  RTC_FN void start(Staging& staging, StoredRow of_lane, Range wanted) { start(staging, 0, of_lane, wanted); }

  RTC_FN void flush() const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      if (has(pass)) value_copies[pass][0].flush(), value_copies[pass][1].flush(), scale_copies[pass].flush();
  }

  template <class From>
  RTC_FN void widen(From& from, Tile& tile, int first) const {
#pragma unroll 1
    for (int pass = 0; pass < kPasses && has(pass); ++pass) {
      const Vector<u32, 4> values[] = {read<Vector<u32, 4>>(place(from, first, pass, 0)),
                                       read<Vector<u32, 4>>(place(from, first, pass, 1))};
      const u32 scales = read<u32>(place(from, first, pass, 2));
#pragma unroll
      for (int n = 0; n < 8; ++n)
        write(place(tile, first, pass, n), widen_nvfp4<Tile::kDtype>(values[n / 4][n % 4], group_scale(scales, n / 2)));
    }
  }

  RTC_FN void widen(Tile& tile, int first) const { widen(tile, tile, first); }
};

template <class Tile, int kCount, Dtype kStored>
using FillFrom = typename Conditional<kStored == Dtype::nvfp4, Nvfp4Fill<Tile, kCount>,
                                      typename Tile::template Fill<kCount, kStored>>::Type;

}  // namespace rtc
