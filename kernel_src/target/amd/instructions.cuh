// AMD instructions that gfx90a, gfx942 and gfx950 share.
//
// The FP8 conversion instructions are not used: they read FNUZ on gfx942 and OCP on gfx950, and
// gfx90a has none, whereas a dtype must mean the same bytes on every GPU.
#pragma once
#include "generated/jit/structs.cuh"
#include "generated/target.cuh"

// The parameters are read in place from the kernarg segment. Otherwise clang makes a private copy of a struct that is
// used in many places.
#define RTC_KERNEL(name, Params, warps)                                          \
  RTC_FN void name##_body(const Params& p);                                      \
  extern "C" __global__ void __launch_bounds__(64 * (warps)) name(const Params) { \
    name##_body(*(const Params*)__builtin_amdgcn_kernarg_segment_ptr());         \
  }                                                                              \
  RTC_FN void name##_body(const Params& p)

#define RTC_KERNEL_MAXNREG(name, Params, warps, registers) RTC_KERNEL(name, Params, warps)

namespace rtc {

template <class T, int kCount>
using Native = T __attribute__((ext_vector_type(kCount)));

RTC_FN u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
RTC_FN u32 block_index() { return __builtin_amdgcn_workgroup_id_x(); }

RTC_FN char* shared_memory() {
  extern __shared__ __attribute__((aligned(128))) char dynamic_shared[];
  return dynamic_shared;
}

RTC_FN void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

RTC_FN void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

RTC_FN u32 shuffle_word(u32 word, int source) { return __builtin_amdgcn_ds_bpermute(source * 4, word); }
RTC_FN char* opaque(const char* smem) { return const_cast<char*>(smem); }
RTC_FN u32 uniform(u32 word) { return __builtin_amdgcn_readfirstlane(word); }
RTC_FN u64 ballot(bool condition) { return __builtin_amdgcn_ballot_w64(condition); }
RTC_FN int count_bits(u64 bits) { return __builtin_popcountll(bits); }

RTC_FN void atomic_max(u32* at, u32 value) {
  __hip_atomic_fetch_max(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

RTC_FN u32 atomic_add(u32* at, u32 value) {
  return __hip_atomic_fetch_add(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

// There are no named barriers, so only a whole block can synchronise.
RTC_FN void named_barrier_sync(int, int) { sync_block(); }
RTC_FN void sync_for_locality(int, int) {}

// There is no PDL: stream order already separates the kernels.
RTC_FN void pdl_wait() {}
RTC_FN void pdl_launch_dependents() {}

RTC_FN float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
RTC_FN float fast_log2(float x) { return __builtin_amdgcn_logf(x); }
RTC_FN float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
RTC_FN float fast_tanh(float x) { return 1 - 2 * fast_reciprocal(1 + fast_exp2(x * (2 * kLog2E))); }
RTC_FN float fp16_to_float(u16 bits) { return bit_cast<_Float16>(bits); }

// Two floats as fp16 or bf16 in one register, rounded to nearest-even.
template <Dtype kType>
RTC_FN u32 pack(float low, float high) {
  if constexpr (kType == Dtype::fp16)
    return bit_cast<u32>(Native<_Float16, 2>{_Float16(low), _Float16(high)});
  else
    return bit_cast<u16>(__bf16(low)) | u32(bit_cast<u16>(__bf16(high))) << 16;
}

RTC_FN u32 fma_fp16x2(u32 a, u32 b, u32 c) {
  using Pair = Native<_Float16, 2>;
  return bit_cast<u32>(__builtin_elementwise_fma(bit_cast<Pair>(a), bit_cast<Pair>(b), bit_cast<Pair>(c)));
}

// Byte n of the result is byte (selector >> 4 n) % 8 of high:low.
RTC_FN u32 permute_bytes(u32 low, u32 high, u32 selector) {
  const auto byte = [&](int n) { return u32((u64(high) << 32 | low) >> (selector >> 4 * n) % 8 * 8 & 0xff) << 8 * n; };
  return byte(0) | byte(1) | byte(2) | byte(3);
}

// Never called: kNativeE4m3 is false.
__device__ u32 e4m3_to_fp16x2(u32 bytes, int half);
__device__ u32 pack_e4m3(float a, float b, float c, float d);

// The copy goes through registers: `start` loads, and `flush` waits for the load and stores to LDS. A tile's loads are
// thus in flight together, and the other warps of the block hide the wait.
template <int kBytes, bool kReadOnce = false>
struct AsyncCopy {
  using Words = Native<u32, kBytes / 4>;
  Words words, *to;
  bool keep;

  RTC_FN void start(void* smem, const char* source, bool wanted, int smem_offset = 0) {
    using GlobalWords = const Words __attribute__((address_space(1)));
    words = kReadOnce ? __builtin_nontemporal_load((GlobalWords*)source) : *(GlobalWords*)source;
    to = reinterpret_cast<Words*>(static_cast<char*>(smem) + smem_offset);
    keep = wanted;
  }

  RTC_FN void flush() const {
    __builtin_amdgcn_sched_barrier(0);  // or the compiler pairs each load with its store, to save registers
    *to = keep ? words : Words{};
  }
};

template <int kBytes> RTC_FN void prefetch(const char*) {}
RTC_FN void commit_copies() {}
template <int kPending> RTC_FN void wait_for_copies() {}

template <Dtype kType>
RTC_FN void mfma_16x16x16(float (&c)[4], const u32 (&a)[2], const u32 (&b)[2]) {
  using Halves = Native<_Float16, 4>;
  using Shorts = Native<short, 4>;
  const Native<u32, 2> left = {a[0], a[1]}, right = {b[0], b[1]};
  Native<float, 4> sum = {c[0], c[1], c[2], c[3]};
  if constexpr (kType == Dtype::fp16)
    sum = __builtin_amdgcn_mfma_f32_16x16x16f16(bit_cast<Halves>(left), bit_cast<Halves>(right), sum, 0, 0, 0);
  else
    sum = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bit_cast<Shorts>(left), bit_cast<Shorts>(right), sum, 0, 0, 0);
#pragma unroll
  for (int i = 0; i < 4; ++i) c[i] = sum[i];
}

}  // namespace rtc
