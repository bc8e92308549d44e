// One row of an NVFP4 cache, written and read four channels per lane. core/nvfp4.py has the format.
#pragma once
#include "tile/groups.cuh"

namespace rtc {

struct Nvfp4Row {
  static constexpr float kLargestE2m1 = 6, kSmallestE4m3 = 0x1p-9f;

  char *values, *scales;
  int width;

  // To nearest-even, saturating. The magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
  static RTC_FN u32 to_e2m1(float x) {
    const float size = fminf(fabsf(x), kLargestE2m1);
    const float steps = size < 2 ? rintf(2 * size) : size < 4 ? rintf(size) + 2 : rintf(size / 2) + 4;
    return bit_cast<u32>(x) >> 31 << 3 | u32(steps);
  }

  static RTC_FN float from_e2m1(u32 code) {
    const int steps = code % 8;
    const float size = steps < 4 ? steps / 2.0f : steps < 6 ? steps - 2 : 2 * steps - 8;
    return code & 8 ? -size : size;
  }

  // The whole warp calls it. load(first) gives four channels.
  template <class Load>
  RTC_FN void store(Load load) const {
#pragma unroll 1
    for (int start = 0; start < width; start += kWarpValues) {
      const int first = start + 4 * lane();
      const Float4 x = first < width ? load(first) : Float4{};
      const bool has_nan = x[0] != x[0] || x[1] != x[1] || x[2] != x[2] || x[3] != x[3];
      const float amax = warp_max(has_nan ? kInf : amax4(x), 3);
      const Fp8 e4m3 = Fp8::of(Dtype::fp8_e4m3);
      const u32 scale_bits = e4m3.encode(amax < kInf ? fmaxf(amax / kLargestE2m1, kSmallestE4m3) : kNaN);
      const float scale = e4m3.decode(scale_bits);
      const Bits4 codes = map<u32>(x, [&](float value) { return scale > 0 ? to_e2m1(value / scale) : 0; });
      if (first >= width) continue;
      write(values + first / 2, u8(codes[0] | codes[1] << 4));
      write(values + first / 2 + 1, u8(codes[2] | codes[3] << 4));
      if (first % 16 == 0) write(scales + first / 16, u8(scale_bits));
    }
  }

  RTC_FN Float4 load(int first) const {
    const u32 codes = read<u8>(values + first / 2) | read<u8>(values + first / 2 + 1) << 8;
    const float scale = Fp8::of(Dtype::fp8_e4m3).decode(read<u8>(scales + first / 16));
    const Bits4 each = {{codes, codes >> 4, codes >> 8, codes >> 12}};
    return map<float>(each, [&](u32 code) { return from_e2m1(code) * scale; });
  }
};

}  // namespace rtc
