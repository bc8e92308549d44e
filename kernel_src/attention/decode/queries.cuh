// Decode's query rows in registers, as the B operand of K Q^T.
#pragma once
#include "tile/shared_tile.cuh"

namespace rtc {

template <class KTile, Dtype kType, int kHeadDim, int kMTiles>
struct Queries {
  // Quantised keys are widened to fp16, so the queries must become fp16 too.
  static constexpr Dtype kOperandType = KTile::kBytewise ? Dtype::fp16 : kType;
  static constexpr int kRegs = sizeof(Mma::B) / 4;

  Mma::B operand[kMTiles][KTile::kFragments] = {};

  // `row` is the address of query Mma::b_col() of the M tile. It is dense and 16-byte aligned.
  RTC_FN void load(int m_tile, const char* row) {
#pragma unroll
    for (int f = 0; f < KTile::kFragments; f += KTile::kStepFragments)
#pragma unroll
      for (int i = 0; i < kRegs; ++i) {
        const int channel = KTile::channel(f, Mma::b_row(i));
        if (KTile::channel(f, 15) >= kHeadDim && channel >= kHeadDim) continue;
        if constexpr (KTile::kStepFragments == 4) {
          const auto pairs = read<Vector<u32, 4>>(row + channel * 2);
#pragma unroll
          for (int j = 0; j < 4; ++j)
            operand[m_tile][f + j].r[i] = permute_bytes(pairs[j / 2], pairs[2 + j / 2], j % 2 ? 0x7632 : 0x5410);
        } else if constexpr (KTile::kBytewise) {
          const auto pairs = read<Vector<u32, 2>>(row + channel * 2);
          operand[m_tile][f].r[i] = (pairs[0] & 0xffff) | pairs[1] << 16;
          operand[m_tile][f + 1].r[i] = pairs[0] >> 16 | (pairs[1] & 0xffff0000);
        } else {
          operand[m_tile][f].r[i] = read<u32>(row + channel * 2);
        }
      }
  }

  RTC_FN void negate(int m_tile) {
#pragma unroll
    for (int n = 0; n < KTile::kFragments * kRegs; ++n) operand[m_tile][n / kRegs].r[n % kRegs] ^= twice(0x8000);
  }

  // Converts the queries to kOperandType, and returns the factor that undoes their scaling.
  RTC_FN float convert() {
    if constexpr (kOperandType == kType) {
      return 1;
    } else {
      float amax = 0;
      for_each_pair([&](u32&, float low, float high) {
        amax = fmaxf(amax, fmaxf(finite_abs(low), finite_abs(high)));
      });
      const int shift = fp16_shift(warp_max(amax));
      const float factor = power_of_two(-shift);
      for_each_pair([&](u32& pair, float low, float high) { pair = pack<kOperandType>(low * factor, high * factor); });
      return power_of_two(shift);
    }
  }

  template <class Visit>
  RTC_FN void for_each_pair(Visit visit) {
#pragma unroll
    for (int n = 0; n < kMTiles * KTile::kFragments * kRegs; ++n) {
      u32& pair = operand[n / kRegs / KTile::kFragments][n / kRegs % KTile::kFragments].r[n % kRegs];
      visit(pair, half_to_float<kType>(pair), half_to_float<kType>(pair >> 16));
    }
  }
};

}  // namespace rtc
