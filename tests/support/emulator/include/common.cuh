// The instructions that both vendors have.
#pragma once
#include "generated/jit/structs.cuh"
#include "generated/target.cuh"

#define RTC_KERNEL(name, Params, warps)                                                     \
  static void name(const Params& p);                                                        \
  static_assert(sizeof(Params) <= 4096);                                                    \
  extern "C" const int params_bytes = sizeof(Params);                                       \
  extern "C" void entry(const void* params) { name(*static_cast<const Params*>(params)); }  \
  static void name(const Params& p)

#define RTC_KERNEL_MAXNREG(name, Params, warps, registers) RTC_KERNEL(name, Params, warps)

namespace rtc {

template <Dtype kType>
constexpr emulator::Format emulated_format() {
  static_assert(kType == Dtype::fp16 || kType == Dtype::bf16 || kType == Dtype::fp8_e4m3);
  using emulator::Format;
  return kType == Dtype::fp16 ? Format::fp16 : kType == Dtype::bf16 ? Format::bf16 : Format::e4m3;
}

using emulator::commit_copies, emulator::fma_fp16x2, emulator::pack_e4m3, emulator::sync_block, emulator::sync_warp;

inline u32 thread_index() { return emulator::current.index; }
inline u32 block_index() { return emulator::current.block; }
inline char* shared_memory() { return emulator::current.shared; }
inline void pdl_wait() {}
inline void sync_for_locality(int, int) {}
inline void pdl_launch_dependents() {}
inline int count_bits(u64 bits) { return __builtin_popcountll(bits); }
inline void atomic_max(u32* at, u32 value) { *at = max(*at, value); }
inline u32 atomic_add(u32* at, u32 value) { return (*at += value) - value; }
inline void fence_device() {}
inline u32 load_relaxed(const u32* at) { return *static_cast<const volatile u32*>(at); }
inline void store_relaxed(u32* at, u32 value) { *at = value; }

inline void atomic_add_floats(char* at, const float* x) {
  auto& sums = *reinterpret_cast<Vector<float, kAtomicFloats>*>(at);
  for (int i = 0; i < kAtomicFloats; ++i) sums[i] += x[i];
}

inline float fast_exp2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }
inline float fast_log2(float x) { return __builtin_log2f(x); }
inline float fast_reciprocal(float x) { return 1 / x; }
inline float fast_tanh(float x) { return tanhf(x); }
inline float fp16_to_float(u16 bits) { return emulator::fp16_to_float(bits); }

inline u32 shuffle_word(u32 word, int source) {
  emulator::shuffle(word, source);
  return word;
}

inline char* opaque(const char* smem) { return const_cast<char*>(smem); }
inline u32 uniform(u32 word) { return shuffle_word(word, 0); }

inline u64 ballot(bool condition) {
  u64 bits = condition;
  emulator::ballot(bits);
  return bits;
}

template <Dtype kType>
u32 pack(float low, float high) {
  if (kType == Dtype::fp16) return emulator::pack_fp16(low, high);
  return kPacksBf16 ? emulator::pack_bf16(low, high) : round_to_bf16(low) | round_to_bf16(high) << 16;
}

inline u32 select_bits(u32 mask, u32 set, u32 clear) { return (set & mask) | (clear & ~mask); }

inline u32 permute_bytes(u32 low, u32 high, u32 selector) {
  const u64 bytes = u64(high) << 32 | low;
  u32 result = 0;
  for (int n = 0; n < 4; ++n) {
    const u32 choice = selector >> 4 * n, byte = bytes >> choice % 8 * 8 & 0xff;
    result |= (choice & 8 ? byte / 128 * 0xff : byte) << 8 * n;  // the fourth bit asks for the byte's sign
  }
  return result;
}

inline u32 e4m3_to_fp16x2(u32 bytes, int half) {
  const u32 pair = permute_bytes(bytes, 0, 0x3120) >> 8 * half;
  return kWidensE4m3Fnuz ? emulator::e4m3fnuz_to_fp16x2(pair) : emulator::e4m3_to_fp16x2(pair);
}

using SharedPointer = char*;
inline SharedPointer to_shared(void* smem) { return static_cast<char*>(smem); }
#define RTC_GLOBAL(pointer) (pointer)
inline void compute_now(float) {}
inline u32 for_addresses(u32 lane) { return lane; }

template <class Words, bool kReadOnce = false>
Words load_global(const char* source) {
  *static_cast<const volatile char*>(source);  // even if the words are not used
  return read<Words>(source);
}

template <class Words>
void store_shared(SharedPointer smem, const Words& words) {
  emulator::shared_offset(smem, sizeof(Words));
  write(smem, words);
}

template <int kBytes, bool kReadOnce>
struct DirectCopy {
  emulator::Copy copy;

  void start(void* smem, const char* source, bool wanted, int smem_offset = 0) {
    emulator::start_copy(copy, static_cast<char*>(smem) + smem_offset, source, kBytes, wanted);
  }

  void flush() const { emulator::flush_copy(copy); }
};

template <int kBytes>
void prefetch(const volatile char* source) { source[0] + source[kBytes - 1]; }

template <int kPending>
void wait_for_copies() { emulator::wait_for_copies(kPending); }

}  // namespace rtc
