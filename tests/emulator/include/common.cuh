// The instructions that both vendors have. The including header defines RTC_EMULATED_LANES.
#pragma once
#include "generated/params.cuh"
#include "generated/target.cuh"

#define RTC_KERNEL(name, Params, warps)                                                     \
  static void name(const Params& p);                                                        \
  extern "C" void entry(const void* params) {                                               \
    pending_copies[emulator::current.lane] = {};                                            \
    name(*static_cast<const Params*>(params));                                              \
  }                                                                                         \
  static void name(const Params& p)

namespace rtc {

constexpr int kEmulatedLanes = RTC_EMULATED_LANES;

// Waits for the warp, then has `Operands::run` carry out the instruction for all lanes.
template <class Operands>
Operands collective(Operands mine) {
  emulator::join([](void* const* all) { Operands::run(reinterpret_cast<Operands* const*>(all)); }, &mine);
  return mine;
}

inline u32 thread_index() { return emulator::current.index; }
inline u32 block_index() { return emulator::current.block; }
inline char* shared_memory() { return emulator::current.shared; }
inline void wait_for_previous_kernel() {}
inline void keep_pace(int, int) {}
inline void admit_next_kernel() {}
inline int count_bits(u64 bits) { return __builtin_popcountll(bits); }
inline void atomic_max(u32* at, u32 value) { *at = max(*at, value); }
inline float fast_exp2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }
inline float fast_log2(float x) { return __builtin_log2f(x); }
inline float fast_reciprocal(float x) { return 1 / x; }

struct Sync { static void run(Sync* const*) {} };
inline void sync_warp() { collective(Sync{}); }

struct Shuffle {
  u32 word, source, result;
  static void run(Shuffle* const* lanes) {
    for (int l = 0; l < kEmulatedLanes; ++l) lanes[l]->result = lanes[lanes[l]->source % kEmulatedLanes]->word;
  }
};
inline u32 shuffle_word(u32 word, int source) { return collective(Shuffle{word, u32(source)}).result; }
inline u32 uniform(u32 word) { return shuffle_word(word, 0); }

struct Ballot {
  u64 bits;
  static void run(Ballot* const* lanes) {
    u64 bits = 0;
    for (int l = 0; l < kEmulatedLanes; ++l) bits |= lanes[l]->bits << l;
    for (int l = 0; l < kEmulatedLanes; ++l) lanes[l]->bits = bits;
  }
};
inline u64 ballot(bool condition) { return collective(Ballot{condition}).bits; }

inline float fp16_to_float(u16 bits) {
  const u32 code = bits & 0x7fff;
  const float size = code >= 0x7c00 ? (code == 0x7c00 ? kInf : kNaN) : bit_cast<float>(code << 13) * 0x1p112f;
  return bits & 0x8000 ? -size : size;
}

inline u32 float_to_fp16(float x) {
  const u32 sign = bit_cast<u32>(x) >> 31 << 15;
  if (!(fabsf(x) < 65520)) return x != x ? 0x7fff : sign | 0x7c00;
  const int exponent = max(exponent_of(x), -14);
  return sign | (((exponent + 14) << 10) + int(rintf(fabsf(x) * power_of_two(10 - exponent))));
}

template <Dtype kType>
u32 round_to(float x) {
  const u32 bits = bit_cast<u32>(x);
  if (kType == Dtype::fp16) return float_to_fp16(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <Dtype kType>
u32 pack(float low, float high) { return round_to<kType>(low) | round_to<kType>(high) << 16; }

// Element e of registers that hold two 16-bit values each.
template <Dtype kType>
float element(const u32* registers, int e) {
  const u32 bits = registers[e / 2] >> e % 2 * 16;
  return kType == Dtype::fp16 ? fp16_to_float(bits) : bit_cast<float>(bits << 16);
}

inline u32 fma_fp16x2(u32 a, u32 b, u32 c) {
  const auto half = [&](int e) {
    return element<Dtype::fp16>(&a, e) * element<Dtype::fp16>(&b, e) + element<Dtype::fp16>(&c, e);
  };
  return pack<Dtype::fp16>(half(0), half(1));
}

template <int kFirstByte>
u32 e4m3_to_fp16x2(u32 bytes) {
  const auto value = [](u32 byte) {
    const int exponent = byte >> 3 & 15, mantissa = byte & 7;
    const float size = exponent ? (1 + mantissa / 8.0f) * power_of_two(exponent - 7) : mantissa / 512.0f;
    return (byte & 0x7f) == 0x7f ? kNaN : byte & 0x80 ? -size : size;
  };
  return pack<Dtype::fp16>(value(bytes >> 8 * kFirstByte), value(bytes >> 8 * (kFirstByte + 2)));
}

// A copy spoils its destination when it is issued, and lands at the last moment that it may.
struct PendingCopies {
  static constexpr u32 kCapacity = 512;
  struct Copy { void* to; u32 data[4], bytes, group; };
  u32 begin, end, group;
  PendingCopies() : begin(0), end(0), group(0) {}
};
static PendingCopies pending_copies[kEmulatedLanes];
static PendingCopies::Copy copy_queue[kEmulatedLanes][PendingCopies::kCapacity];

template <int kBytes, bool kReadOnce = false>
struct AsyncCopy {
  PendingCopies::Copy copy;

  void start(void* smem, const char* source, bool wanted) {
    if ((u64(smem) | u64(source)) % kBytes) emulator::fail("a misaligned copy");
    copy = {smem, {}, kBytes, pending_copies[emulator::current.lane].group};
    for (int i = 0; i < kBytes / 4; ++i) copy.data[i] = reinterpret_cast<const volatile u32*>(source)[i] * wanted;
    __builtin_memset(smem, 0xff, kBytes);
  }

  void release() const {
    PendingCopies& pending = pending_copies[emulator::current.lane];
    if (pending.end - pending.begin == PendingCopies::kCapacity) emulator::fail("too many copies in flight");
    copy_queue[emulator::current.lane][pending.end++ % PendingCopies::kCapacity] = copy;
  }
};

template <int kBytes>
void prefetch(const volatile char* source) { source[0] + source[kBytes - 1]; }

inline void commit_copies() { ++pending_copies[emulator::current.lane].group; }

template <int kPending>
void wait_for_copies() {
  PendingCopies& pending = pending_copies[emulator::current.lane];
  for (; pending.begin != pending.end; ++pending.begin) {
    const auto& copy = copy_queue[emulator::current.lane][pending.begin % PendingCopies::kCapacity];
    if (copy.group + kPending >= pending.group) break;
    __builtin_memcpy(copy.to, copy.data, copy.bytes);
  }
}

}  // namespace rtc
