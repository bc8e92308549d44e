// What the element-wise kernels have in common: a warp works on one segment of one row.
#pragma once
#include "generated/ops/convert.cuh"
#include "tile/tensor.cuh"

namespace rtc {

constexpr int kWarpValues = 4 * kLanes;  // that a warp covers per iteration along a row

// Elements [begin, end) of row (i, j, k).
struct Segment {
  u32 i, j, k;
  i64 begin, end;

  static RTC_FN Segment number(u32 n, const RowGrid& grid) {
    const u32 row = n / grid.segments, plane = row / grid.shape[2];
    const i64 begin = i64(n % grid.segments) * kSegmentValues;
    return {plane / grid.shape[1], plane % grid.shape[1], row % grid.shape[2],
            begin, min(begin + kSegmentValues, grid.length)};
  }

  RTC_FN bool is_outside(const RowGrid& grid) const { return i >= grid.shape[0]; }
  RTC_FN i64 lane_begin() const { return begin + 4 * lane(); }
  RTC_FN Row of(const Tensor& t) const { return row_of(t, i, j, k, end); }
};

// Four factors from a row of fp32 scales, or `value` four times if there is no such row.
RTC_FN Float4 load_scales(const Row& scales, float value, i64 first) {
  if (scales.data && scales.stride) return bit_cast<Float4>(scales.load_as<u32>(first));
  if (scales.data) value = read<float>(scales.data);
  return {{value, value, value, value}};
}

// Converts between dtypes, dividing or multiplying by a scale. With nothing to change, the bits are copied, NaN
// included.
template <int kCount, class ScaleOf>
RTC_FN Vector<u32, kCount> converted(const Vector<u32, kCount>& bits, Dtype from, Dtype to, Scaling scaling,
                                     ScaleOf scale_of) {
  if (scaling == Scaling::none && to == from) return bits;
  auto x = decode(bits, from);
  if (scaling == Scaling::divide)
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] /= scale_of(i);
  else
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] *= scale_of(i);
  return encode(x, to);
}

RTC_FN void convert4(const Row& to, const Row& from, i64 first, const Float4& scale, Scaling scaling) {
  const Bits4 bits = from.load_bits(first);
  to.store_bits(first, converted(bits, from.dtype, to.dtype, scaling, [&](int i) { return scale[i]; }));
}

// The scale that maps a magnitude to the largest value of the stored type.
RTC_FN float scale_for(float magnitude, float largest) { return fmaxf(magnitude / largest, kSmallestScale); }

// Atomic max of a positive float. Such floats are ordered as their bits are.
RTC_FN void atomic_max_positive(char* at, float value) {
  if (value > read<float>(at)) atomic_max(reinterpret_cast<u32*>(at), bit_cast<u32>(value));
}

// The largest finite magnitude from element `begin` to the end of the row, in every lane.
RTC_FN float row_amax(const Row& row, i64 begin) {
  float amax = 0;
  for (i64 first = begin + 4 * lane(); first < row.length; first += kWarpValues) {
    const Float4 x = row.load(first);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (first + i < row.length) amax = fmaxf(amax, finite_abs(x[i]));
  }
  return warp_max(amax);
}

// The dot product of two rows of the same length. The whole warp calls it.
RTC_FN float warp_dot(const Row& a, const Row& b) {
  float sum = 0;
  for (int first = 4 * lane(); first < a.length; first += kWarpValues) {
    const Float4 x = a.load(first), y = b.load(first);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum += x[i] * y[i];
  }
  return warp_sum(sum);
}

}  // namespace rtc
