// Number types and the few library functions that kernels need. No system header is included.
#pragma once

#define RTC_FN __device__ __forceinline__

namespace rtc {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

constexpr float kInf = __builtin_bit_cast(float, 0x7f800000);
constexpr float kNaN = __builtin_bit_cast(float, 0x7fc00000);
constexpr float kLargestFloat = 0x1.fffffep127f;
constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

// Values that move as one aligned load or store.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T v[kCount];
  RTC_FN T& operator[](int i) { return v[i]; }
  RTC_FN const T& operator[](int i) const { return v[i]; }
};

using Float4 = Vector<float, 4>;

template <class T> RTC_FN constexpr T min(T a, T b) { return b < a ? b : a; }
template <class T> RTC_FN constexpr T max(T a, T b) { return a < b ? b : a; }
template <class T> RTC_FN constexpr T clamp(T x, T low, T high) { return min(max(x, low), high); }
template <class T> RTC_FN constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }

template <bool kCondition, class IfTrue, class IfFalse> struct Conditional { using Type = IfFalse; };
template <class IfTrue, class IfFalse> struct Conditional<true, IfTrue, IfFalse> { using Type = IfTrue; };

struct Range {
  int begin, end;
  RTC_FN int size() const { return end - begin; }
  RTC_FN bool is_empty() const { return end <= begin; }
  RTC_FN bool contains(int i) const { return begin <= i && i < end; }
  RTC_FN bool covers(int first, int count) const { return begin <= first && first + count <= end; }
  RTC_FN Range within(Range other) const { return {max(begin, other.begin), min(end, other.end)}; }
  RTC_FN Range counted_from(int origin) const { return {begin - origin, end - origin}; }
};

constexpr Range kEverything = {-0x7fffffff - 1, 0x7fffffff};

template <class To, class From> RTC_FN To bit_cast(const From& from) { return __builtin_bit_cast(To, from); }
template <class T> RTC_FN T read(const char* at) { return *reinterpret_cast<const T*>(at); }
template <class T> RTC_FN void write(char* at, T value) { *reinterpret_cast<T*>(at) = value; }

// floor(log2 |x|) of a normal number; -127 for zero.
RTC_FN int exponent_of(float x) { return int(bit_cast<u32>(x) >> 23 & 0xff) - 127; }

// 2^e, for e from -126 to 127.
RTC_FN float power_of_two(int e) { return bit_cast<float>(u32(e + 127) << 23); }

// The bits of the nearest bf16, with ties to even, for chips that have no such conversion.
RTC_FN u32 round_to_bf16(float x) {
  const u32 bits = bit_cast<u32>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// |x|, or 0 for NaN and infinity, which must not decide a scale that other values share.
RTC_FN float finite_abs(float x) { return fabsf(x) < kInf ? fabsf(x) : 0.0f; }

}  // namespace rtc
