// Group-wise quantisation, with one scale per group of adjacent channels, as in the latent part of a packed MLA row. A
// lane holds four channels, so a group lies in adjacent lanes. Every lane of the warp must take part.
#pragma once
#include "generated/ops/kv_cache/groups.cuh"
#include "tile/rows.cuh"

namespace rtc {

// The least power of two that is not below x, which is positive and normal.
RTC_FN float next_power_of_two(float x) { return bit_cast<float>((bit_cast<u32>(x) + 0x7fffff) & 0x7f800000); }

RTC_FN float amax4(const Float4& x) {
  const Float4 size = map<float>(x, finite_abs);
  return fmaxf(fmaxf(size[0], size[1]), fmaxf(size[2], size[3]));
}

RTC_FN float fitted_scale(float amax, float largest) { return amax > 0 ? scale_for(amax, largest) : 1.0f; }

// Four stored values, packed as they lie in a dense row.
template <class T>
RTC_FN Vector<T, 4> narrowed(const Bits4& bits) { return map<T>(bits, [](u32 b) { return b; }); }

RTC_FN u32 int8_or_e4m3(const Float4& x, Dtype type) {
  return type == Dtype::int8 ? encode_bytes(x, Dtype::int8) : encode_bytes(x, Dtype::fp8_e4m3);
}

// Scales x in place, leaving only the rounding to the store, and returns the scale of its group.
RTC_FN float scale_group(Float4& x, const GroupingParams& grouping) {
  const float amax = warp_max(amax4(x), grouping.channels / 4 - 1);
  float scale, limit = kInf;
  if (grouping.rule == GroupRule::power_of_two) {
    scale = next_power_of_two(fmaxf(amax / grouping.largest, kSmallestPowerScale));
  } else if (grouping.rule == GroupRule::clipped) {
    limit = fmaxf(amax, kSmallestClippedAmax) * load_scale(grouping.clip_ratio);
    scale = limit / grouping.largest;
  } else {
    scale = fitted_scale(amax, grouping.largest);
  }
  x = map<float>(x, [&](float value) { return clamp(value, -limit, limit) / scale; });
  return scale;
}

// Stores the lane's channels from `first` on, if the row has them. `scales` holds fp32, or exponents as bytes.
RTC_FN void store_grouped(const Row& values, const Row& scales, int first, Float4 x, const GroupingParams& grouping) {
  const float scale = scale_group(x, grouping);
  values.store(first, x);
  if (first >= values.length || first % grouping.channels) return;
  char* const to = scales.data + first / grouping.channels * scales.stride;
  if (scales.dtype == Dtype::fp32) write(to, scale); else write(to, u8(exponent_of(scale) + 127));
}

}  // namespace rtc
