// 8-bit cache bytes to fp16, two values at a time. fp16 holds every value of every 8-bit type
// exactly, NaN and infinity included, and is the cheapest type to reach.
#pragma once
#include "target/target.cuh"

namespace rtc {

RTC_FN constexpr u32 twice(u32 half) { return half * 0x10001u; }

template <Dtype kType>
constexpr bool kHasConversion =
    kType == Dtype::fp8_e4m3 ? kWidensE4m3 : kType == Dtype::fp8_e4m3fnuz && kWidensE4m3Fnuz;

// Bytes 0 and 2 (or 1 and 3) of a word, as two fp16.
template <Dtype kType, int kFirstByte>
RTC_FN u32 widen(u32 bytes) {
  constexpr u32 kMinusZero = twice(0x8000);
  if constexpr (kType == Dtype::int8 || kType == Dtype::uint8_offset) {
    // As the low mantissa bits of 1024, an offset byte reads 1152 + its value.
    constexpr u32 kFlip = kType == Dtype::int8 ? 0x80808080 : 0;
    const u32 biased = permute_bytes(bytes ^ kFlip, 0x64, kFirstByte ? 0x4341 : 0x4240);
    return fma_fp16x2(biased, twice(0x3c00), twice(0xe480));
  } else if constexpr (kHasConversion<kType>) {
    return e4m3_to_fp16x2(permute_bytes(bytes, 0, 0x3120), kFirstByte);
  } else {
    const u32 high = bytes << 8 * (1 - kFirstByte);
    const u32 sign = high & twice(0x8000), magnitude = high & twice(0x7f00);
    if constexpr (kType == Dtype::fp8_e5m2) {
      return sign | magnitude;
    } else if constexpr (kType == Dtype::fp8_e4m3) {
      // One bit to the right, the value is 256 times too small. Only 0x7f, NaN, carries into bit 14.
      const u32 nan = ((magnitude >> 1) + twice(0x80)) & twice(0x4000);
      return fma_fp16x2(sign | magnitude >> 1 | nan, twice(0x5c00), kMinusZero);
    } else {
      const u32 minus_zero = sign & ~(magnitude + twice(0x7f00));
      const u32 nan = minus_zero - (minus_zero >> 6);
      if constexpr (kType == Dtype::fp8_e4m3fnuz) {
        return fma_fp16x2(sign | magnitude >> 1 | nan, twice(0x5800), kMinusZero);
      } else {
        // Half the e5m2 value: lower the exponent by one, or where it is below 2, halve the bits.
        const u32 is_large = ((magnitude + twice(0x7800)) & twice(0x8000)) >> 15;
        const u32 drop = is_large << 10 | (magnitude >> 1 & ~(is_large * 0xffff));
        return sign | (magnitude - drop) | nan;
      }
    }
  }
}

// Calls use(0, operand) for the even bytes of a matrix operand, and use(1, operand) for the odd ones.
template <Dtype kType, class Operand, class Use>
RTC_FN void widen_operand(const Operand& bytes, Use use) {
  Operand even, odd;
#pragma unroll
  for (int i = 0; i < int(sizeof(Operand) / 4); ++i) {
    even.r[i] = widen<kType, 0>(bytes.r[i]);
    odd.r[i] = widen<kType, 1>(bytes.r[i]);
  }
  use(0, even);
  use(1, odd);
}

// Queries must be fp16 to be multiplied with such operands. bf16 has the wider range, so they are first divided by
// 2^fp16_shift, which brings the largest to 2^14. That is exact for all values within a factor of 2^28 of it.
RTC_FN int fp16_shift(float largest) { return max(exponent_of(largest) - 14, -60); }

struct Unscaled {};
RTC_FN float operator*(float x, Unscaled) { return x; }

// Eight bytes as eight fp16 or bf16, in order. bf16 holds them exactly too, so it is the upper half of their fp32. With
// a float `scale` they are rounded.
template <Dtype kType, Dtype kWide, class Scale = Unscaled>
RTC_FN Vector<u32, 4> widen_in_order(u32 first, u32 second, Scale scale = {}) {
  const auto pair = [&](u32 bytes, int half) {
    const u32 sorted = permute_bytes(bytes, 0, 0x3120);
    u32 both = half ? widen<kType, 1>(sorted) : widen<kType, 0>(sorted);
    if constexpr (kHasConversion<kType>) both = e4m3_to_fp16x2(bytes, half);
    const u16 low = both, high = both >> 16;
    if constexpr (!__is_empty(Scale)) return pack<kWide>(fp16_to_float(low) * scale, fp16_to_float(high) * scale);
    else if constexpr (kWide == Dtype::fp16) return both;
    else return permute_bytes(bit_cast<u32>(fp16_to_float(low)), bit_cast<u32>(fp16_to_float(high)), 0x7632);
  };
  return {{pair(first, 0), pair(first, 1), pair(second, 0), pair(second, 1)}};
}

}  // namespace rtc
