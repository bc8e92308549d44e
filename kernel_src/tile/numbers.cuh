// Conversions between float and stored bits, for a dtype that is known only at run time. They round to nearest-even,
// and the 8-bit types saturate. An FP8 dtype means the same bytes on every GPU.
#pragma once
#include "target/target.cuh"

namespace rtc {

RTC_FN constexpr int size_of(Dtype type) {
  return type == Dtype::fp32 ? 4 : type == Dtype::fp16 || type == Dtype::bf16 ? 2 : 1;
}

// Of NVFP4, the values without their scales.
RTC_FN constexpr int bytes_of(Dtype type, int count) {
  return type == Dtype::nvfp4 ? count / 2 : count * size_of(type);
}

struct Fp8 {
  int mantissa_bits, bias;
  float largest;
  bool fnuz;  // no infinity and no -0, whose byte 0x80 is the only NaN

  static RTC_FN Fp8 of(Dtype type) {
    if (type == Dtype::fp8_e4m3) return {3, 7, 448.0f, false};
    if (type == Dtype::fp8_e4m3fnuz) return {3, 8, 240.0f, true};
    if (type == Dtype::fp8_e5m2) return {2, 15, 57344.0f, false};
    return {2, 16, 57344.0f, true};
  }

  RTC_FN u32 encode(float x) const {
    const float magnitude = fminf(fabsf(x), largest);
    const int exponent = max(exponent_of(magnitude), 1 - bias);
    const int steps = int(rintf(magnitude * power_of_two(mantissa_bits - exponent)));
    const u32 code = ((exponent + bias - 1) << mantissa_bits) + steps;  // steps carry into the exponent
    const u32 sign = fnuz && code == 0 ? 0 : bit_cast<u32>(x) >> 31 << 7;
    return x != x ? (fnuz ? 0x80 : 0x7f) : sign | code;
  }

  RTC_FN float decode(u32 byte) const {
    const int code = byte & 0x7f, exponent = max(code >> mantissa_bits, 1);
    const int steps = code - ((exponent - 1) << mantissa_bits);
    float magnitude = steps * power_of_two(exponent - bias - mantissa_bits);
    if (magnitude > largest) magnitude = code == 0x7c ? kInf : kNaN;
    return fnuz && byte == 0x80 ? kNaN : byte & 0x80 ? -magnitude : magnitude;
  }
};

template <Dtype kType>
RTC_FN float half_to_float(u32 bits) {
  return kType == Dtype::fp16 ? fp16_to_float(u16(bits)) : bit_cast<float>(bits << 16);
}

// The stored bits of four values, each in the low end of a word.
using Bits4 = Vector<u32, 4>;

template <class To, class From, int kCount, class Function>
RTC_FN Vector<To, kCount> map(const Vector<From, kCount>& x, Function f) {
  Vector<To, kCount> y;
#pragma unroll
  for (int i = 0; i < kCount; ++i) y[i] = To(f(x[i]));
  return y;
}

template <int kCount = 4>
RTC_FN Vector<float, kCount> decode(const Vector<u32, kCount>& bits, Dtype type) {
  if (type == Dtype::bf16) return map<float>(bits, [](u32 b) { return half_to_float<Dtype::bf16>(b); });
  if (type == Dtype::fp16) return map<float>(bits, [](u32 b) { return half_to_float<Dtype::fp16>(b); });
  if (type == Dtype::fp32) return bit_cast<Vector<float, kCount>>(bits);
  if (type == Dtype::int8 || type == Dtype::uint8_offset) {
    const u32 flip = type == Dtype::int8 ? 0x80 : 0;
    return map<float>(bits, [&](u32 b) { return int(b ^ flip) - 128; });
  }
  if constexpr (kWidensE4m3)
    if (type == Dtype::fp8_e4m3) return map<float>(bits, [](u32 b) { return fp16_to_float(e4m3_to_fp16x2(b, 0)); });
  const Fp8 format = Fp8::of(type);
  return map<float>(bits, [&](u32 b) { return format.decode(b); });
}

template <int kCount = 4>
RTC_FN Vector<u32, kCount> encode(const Vector<float, kCount>& values, Dtype type) {
  if (type == Dtype::bf16) return map<u32>(values, [](float x) { return pack<Dtype::bf16>(x, 0); });
  if (type == Dtype::fp16) return map<u32>(values, [](float x) { return pack<Dtype::fp16>(x, 0); });
  if (type == Dtype::fp32) return bit_cast<Vector<u32, kCount>>(values);
  if (type == Dtype::int8 || type == Dtype::uint8_offset) {
    const int offset = type == Dtype::int8 ? 0 : 128;
    return map<u32>(values, [&](float x) {
      return (int(x != x ? 0.0f : rintf(clamp(x, -128.0f, 127.0f))) + offset) & 0xff;
    });
  }
  if constexpr (kPacksE4m3)
    if (type == Dtype::fp8_e4m3) return map<u32>(values, [](float x) { return pack_e4m3(x, 0, 0, 0); });
  const Fp8 format = Fp8::of(type);
  return map<u32>(values, [&](float x) { return format.encode(x); });
}

// As `encode`, for an 8-bit type, with the four bytes packed into one word.
RTC_FN u32 encode_bytes(const Float4& x, Dtype type) {
  if constexpr (kPacksE4m3)
    if (type == Dtype::fp8_e4m3) return pack_e4m3(x[0], x[1], x[2], x[3]);
  const Bits4 bytes = encode(x, type);
  return bytes[0] | bytes[1] << 8 | bytes[2] << 16 | bytes[3] << 24;
}

}  // namespace rtc
