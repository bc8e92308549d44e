// What the expressions of an `experimental.Variant` may use. They are compiled in this namespace, as the functions
// of generated/variant.cuh.
#pragma once
#include "generated/ops/attention/params.cuh"
#include "tile/tensor.cuh"

namespace rtc::variant {

constexpr float inf = kInf;

struct Result {
  float score, slope;  // the new score, and its derivative
  bool is_kept;

  RTC_FN float logit() const { return is_kept ? score : -kInf; }
};

// An index that is a float may be NaN, or beyond any integer.
template <class T> RTC_FN T as_integer(T index) { return index; }
RTC_FN int as_integer(float index) { return int(fminf(fmaxf(index, 0), 1 << 30)); }
RTC_FN int as_integer(double index) { return index > 0 ? int(min<double>(index, 1 << 30)) : 0; }

// An array with kRank axes left to index. Indices are clamped, because a variant also sees the scores beyond the
// lengths.
template <Dtype kType, int kRank, int kAxis = 0>
struct Array {
  const VariantArray& array;
  const char* from = array.elements.data;

  template <class Index>
  RTC_FN auto operator[](Index index) const {
    const auto whole = as_integer(+index);
    const i64 clamped = clamp<decltype(+whole)>(whole, 0, array.last[kAxis]);
    return get<kRank - 1>(from + clamped * array.elements.stride[kAxis]);
  }

  // As in Python, a negative index counts from the end.
  template <class Index>
  RTC_FN auto from_either_end(Index index) const { return (*this)[index < 0 ? index + array.last[kAxis] + 1 : index]; }

  template <int kLeft>
  RTC_FN auto get(const char* at) const {
    if constexpr (kLeft > 0) return Array<kType, kLeft, kAxis + 1>{array, at};
    else if constexpr (kType == Dtype::boolean) return bool(read<u8>(at));
    else if constexpr (kType == Dtype::int32) return read<i32>(at);
    else if constexpr (kType == Dtype::int64) return read<i64>(at);
    else return load_float(at, kType);
  }
};

template <Dtype kType, int kRank>
RTC_FN auto array_of(const VariantArray& array) {
  return Array<kType, kRank, -1>{array}.template get<kRank>(array.elements.data);
}

// A parameter or a literal after "/". It is the same for all scores, so its inverse is computed once.
template <class T> struct Divisor { T value; float inverse; };
template <class T> RTC_FN Divisor<T> divisor(T value) { return {value, 1 / float(value)}; }
template <class T> RTC_FN T divide(T x, T by, float) { return x / by; }

// Markstein's correction makes x * inverse the correctly rounded quotient, unless a term underflows. That takes four
// instructions, where a division takes over twice as many and a branch.
RTC_FN float divide(float x, float by, float inverse) {
  const float quotient = x * inverse, rest = fmaf(-quotient, by, x), corrected = fmaf(rest, inverse, quotient);
  return fabsf(rest) < fabsf(x) ? corrected : quotient;  // zeros and infinities need none
}

template <class A, class T>
RTC_FN auto operator/(A x, Divisor<T> by) {
  using Common = decltype(x / by.value);
  return divide(Common(x), Common(by.value), by.inverse);
}

// These shadow the library's functions, which take several times as long.
RTC_FN float exp2(float x) { return fast_exp2(x); }
RTC_FN float exp(float x) { return fast_exp2(x * kLog2E); }
RTC_FN float log2(float x) { return fast_log2(x); }
RTC_FN float log(float x) { return fast_log2(x) * kLn2; }
RTC_FN float sigmoid(float x) { return fast_reciprocal(1 + exp(-x)); }
RTC_FN float tanh(float x) { return fast_tanh(x); }
RTC_FN float sqrt(float x) { return sqrtf(x); }

// For any mix of types.
template <class T> RTC_FN auto abs(T x) { return x < 0 ? -x : x; }
template <class A, class B> RTC_FN auto min(A a, B b) { return b < a ? b : a; }
template <class A, class B> RTC_FN auto max(A a, B b) { return a < b ? b : a; }
template <class A, class B, class C> RTC_FN auto clamp(A x, B low, C high) { return min(max(x, low), high); }

// For traced functions: Python's operators, and names that no parameter can shadow. Nothing traps, whatever the
// operands.
namespace traced {

using variant::abs, variant::divisor, variant::max, variant::min;

template <class T>
RTC_FN T modulo(T x, T by) {
  const T rest = by == 0 || by == -1 ? 0 : x % by;
  return rest != 0 && (rest < 0) != (by < 0) ? rest + by : rest;
}

RTC_FN float modulo(float x, float by) {
  const float rest = fmodf(x, by);
  return rest != 0 && (rest < 0) != (by < 0) ? rest + by : rest;
}

template <class T>
RTC_FN T floor_divide(T x, T by) {
  if (by == 0 || by == -1) return x * by;
  return x / by - (x % by != 0 && (x < 0) != (by < 0));
}

RTC_FN float floor_divide(float x, float by) { return by == 0 ? x / by : rintf((x - modulo(x, by)) / by); }

template <class T> RTC_FN T shift_left(T x, T bits) { return u64(x) << clamp(bits, 0, 63); }
template <class T> RTC_FN T shift_right(T x, T bits) { return x >> clamp(bits, 0, int(8 * sizeof(T) - 1)); }

RTC_FN int to_int(bool x) { return x; }
RTC_FN long long to_int(float x) { return x == x ? clamp(x, -0x1p62f, 0x1p62f) : 0; }

}  // namespace traced

}  // namespace rtc::variant
