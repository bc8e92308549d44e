// Conversions between float and the small formats. They round to nearest-even.
#include "numbers.h"

#include <algorithm>

namespace emulator {
namespace {

// The code of a finite magnitude.
template <int kMantissaBits, int kBias>
u32 narrow(float size) {
  const int exponent = std::max(int(bit_cast<u32>(size) >> 23) - 127, 1 - kBias);
  const float steps = size * bit_cast<float>(u32(127 + kMantissaBits - exponent) << 23);
  return ((exponent + kBias - 1) << kMantissaBits) + int(rintf(steps));
}

u32 sign_of(float x) { return bit_cast<u32>(x) >> 31; }
u32 to_e4m3(float x) { return x != x ? 0x7f : sign_of(x) << 7 | narrow<3, 7>(std::min(fabsf(x), 448.0f)); }

u32 to_fp16(float x) {
  return x != x ? 0x7fff : sign_of(x) << 15 | (fabsf(x) < 65520 ? narrow<10, 15>(fabsf(x)) : 0x7c00);
}

u32 to_bf16(float x) {
  const u32 bits = bit_cast<u32>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace

float fp16_to_float(u32 bits) { return widen<Format::fp16, float>(bits); }
u32 pack_fp16(float low, float high) { return to_fp16(low) | to_fp16(high) << 16; }
u32 pack_bf16(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }

u32 pack_e4m3(float a, float b, float c, float d) {
  return to_e4m3(a) | to_e4m3(b) << 8 | to_e4m3(c) << 16 | to_e4m3(d) << 24;
}

u32 fma_fp16x2(u32 a, u32 b, u32 c) {
  const auto half = [&](int at) { return fp16_to_float(a >> at) * fp16_to_float(b >> at) + fp16_to_float(c >> at); };
  return pack_fp16(half(0), half(16));
}

// Of bytes 0 and 2.
u32 e4m3_to_fp16x2(u32 bytes) {
  return pack_fp16(widen<Format::e4m3, float>(bytes), widen<Format::e4m3, float>(bytes >> 16));
}

// Its exponent's bias is one higher than OCP's. 0x80 is the only NaN, and 0x7f is 240.
u32 e4m3fnuz_to_fp16x2(u32 bytes) {
  const auto value = [](u32 byte) {
    const float size = (byte & 0x7f) == 0x7f ? 240 : widen<Format::e4m3, float>(byte & 0x7f) / 2;
    return (byte & 0xff) == 0x80 ? __builtin_nanf("") : byte & 0x80 ? -size : size;
  };
  return pack_fp16(value(bytes), value(bytes >> 16));
}

}  // namespace emulator
