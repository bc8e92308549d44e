// Access to a `Tensor`: global memory with up to four axes, any strides and a run-time dtype.
#pragma once
#include "tile/numbers.cuh"

namespace rtc {

RTC_FN u32 operator/(u32 x, const Divisor& by) { return u64(x) * by.multiplier >> by.shift; }
RTC_FN u32 operator%(u32 x, const Divisor& by) { return x - x / by * by.value; }

RTC_FN char* at(const Tensor& t, i64 i, i64 j = 0, i64 k = 0, i64 l = 0) {
  return RTC_GLOBAL(t.data) + i * t.stride[0] + j * t.stride[1] + k * t.stride[2] + l * t.stride[3];
}

RTC_FN i64 load_integer(const Tensor& t, i64 i, i64 j = 0, i64 k = 0) {
  return t.dtype == Dtype::int64 ? read<i64>(at(t, i, j, k)) : read<i32>(at(t, i, j, k));
}

// An element of an fp32 tensor, or the scalar that stands in for a tensor with no data.
RTC_FN float load_scale(const Tensor& t, i64 i = 0, i64 j = 0, i64 k = 0) {
  return t.data ? read<float>(at(t, i, j, k)) : t.value;
}

// Loads a floating-point element of 16 bits or more.
RTC_FN float load_float(const char* from, Dtype type) {
  if (type == Dtype::fp32) return read<float>(from);
  if (type == Dtype::fp64) return float(read<double>(from));
  const u16 bits = read<u16>(from);
  return type == Dtype::fp16 ? half_to_float<Dtype::fp16>(bits) : half_to_float<Dtype::bf16>(bits);
}

// Calls use(type) with a constant, which takes the choice among those types out of a loop of load_float.
template <class Use>
RTC_FN void with_float_type(Dtype type, Use use) {
  if (type == Dtype::bf16) use(Dtype::bf16);
  else if (type == Dtype::fp16) use(Dtype::fp16);
  else if (type == Dtype::fp32) use(Dtype::fp32);
  else use(Dtype::fp64);
}

// Stores an element of 16 or 32 bits.
RTC_FN void store_float(char* to, Dtype type, float x) {
  if (type == Dtype::fp32) write(to, x);
  else write(to, u16(type == Dtype::fp16 ? pack<Dtype::fp16>(x, 0) : pack<Dtype::bf16>(x, 0)));
}

// The last axis of a tensor, read and written four values at a time: as one access where they are
// dense and aligned, otherwise one by one. Values past the end read as zero bits and are not written.
struct Row {
  char* data;
  i64 stride, length;
  Dtype dtype;

  RTC_FN Bits4 load_bits(i64 first) const {
    const int size = size_of(dtype);
    return size == 2 ? load_as<u16>(first) : size == 1 ? load_as<u8>(first) : load_as<u32>(first);
  }

  RTC_FN void store_bits(i64 first, const Bits4& bits) const {
    const int size = size_of(dtype);
    size == 2 ? store_as<u16>(first, bits) : size == 1 ? store_as<u8>(first, bits) : store_as<u32>(first, bits);
  }

  RTC_FN Float4 load(i64 first) const { return decode(load_bits(first), dtype); }
  RTC_FN void store(i64 first, const Float4& values) const { store_bits(first, encode(values, dtype)); }

  template <class T>
  RTC_FN bool is_vector(i64 first) const {
    return stride == sizeof(T) && first + 4 <= length && u64(data) % (4 * sizeof(T)) == 0;
  }

  template <class T>
  RTC_FN Bits4 load_as(i64 first) const {
    const char* from = data + first * stride;
    if (is_vector<T>(first)) return map<u32>(read<Vector<T, 4>>(from), [](T b) { return b; });
    Bits4 bits = {};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (first + i < length) bits[i] = read<T>(from + i * stride);
    return bits;
  }

  template <class T>
  RTC_FN void store_as(i64 first, const Bits4& bits) const {
    char* to = data + first * stride;
    if (is_vector<T>(first)) return write(to, map<T>(bits, [](u32 b) { return b; }));
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (first + i < length) write(to + i * stride, T(bits[i]));
  }
};

RTC_FN Row row_of(const Tensor& t, i64 i, i64 j, i64 k, i64 length) {
  return {at(t, i, j, k), t.stride[3], length, t.dtype};
}

}  // namespace rtc
