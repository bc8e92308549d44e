// AMD instructions, for Instinct (CDNA 2 to 4) and Radeon (RDNA 3 and 4).
#pragma once
#include "generated/jit/structs.cuh"
#include "generated/target.cuh"

// The parameters are read in place from the kernarg segment. Otherwise clang makes a private copy of a struct that is
// used in many places.
#define RTC_KERNEL_WITH_WAVES(name, Params, warps, waves_per_simd)                                       \
  RTC_FN void name##_body(const Params& p);                                                              \
  extern "C" __global__                                                                                  \
  __attribute__((amdgpu_flat_work_group_size(1, kLanes * (warps)), amdgpu_waves_per_eu(waves_per_simd))) \
  void name(const Params) { name##_body(*(const Params*)__builtin_amdgcn_kernarg_segment_ptr()); }       \
  RTC_FN void name##_body(const Params& p)

// Two waves per SIMD also keep CDNA's accumulators in ordinary registers, where the softmax reaches them with no moves.
#define RTC_KERNEL(name, Params, warps) RTC_KERNEL_WITH_WAVES(name, Params, warps, 2)

// Decode has as many warps as LDS can hold. If those are one per SIMD, each may take all of its registers.
#define RTC_KERNEL_MAXNREG(name, Params, warps, registers) RTC_KERNEL_WITH_WAVES(name, Params, warps, warps > 4 ? 2 : 1)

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
RTC_FN int count_bits(u64 bits) { return __builtin_popcountll(bits); }

RTC_FN u64 ballot(bool condition) {
  if constexpr (kLanes == 32) return __builtin_amdgcn_ballot_w32(condition);
  else return __builtin_amdgcn_ballot_w64(condition);
}

// The word of lane ^ 1, and on RDNA that of lane ^ 16. Unlike a shuffle, they do not pass through LDS.
RTC_FN u32 from_neighbour(u32 word) { return __builtin_amdgcn_mov_dpp(word, 0b10'11'00'01, 0xf, 0xf, true); }
RTC_FN u32 from_other_half(u32 word) {
  return __builtin_amdgcn_permlanex16(word, word, 0x76543210, 0xfedcba98, false, false);
}

RTC_FN void atomic_max(u32* at, u32 value) {
  __hip_atomic_fetch_max(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

RTC_FN u32 atomic_add(u32* at, u32 value) {
  return __hip_atomic_fetch_add(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

// The compiler's own atomic would be a compare-and-swap loop, in case the memory is the host's.
RTC_FN void atomic_add_floats(char* at, const float* x) {
  __builtin_amdgcn_global_atomic_fadd_f32((float __attribute__((address_space(1)))*)u64(at), x[0]);
}

RTC_FN void fence_device() { __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "agent"); }
RTC_FN u32 load_relaxed(const u32* at) { return __hip_atomic_load(at, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); }
RTC_FN void store_relaxed(u32* at, u32 value) {
  __hip_atomic_store(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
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
  const auto choice = [&](int n) { return (selector >> 4 * n) % 8 << 8 * n; };
  return __builtin_amdgcn_perm(high, low, choice(0) | choice(1) | choice(2) | choice(3));
}

RTC_FN u32 select_bits(u32 mask, u32 set, u32 clear) { return set & mask | clear & ~mask; }

// Converts the two e4m3 values in a word's low half (0) or high half (1). They are FNUZ on gfx942, and OCP on gfx950
// and RDNA 4. Needs kWidensE4m3Fnuz or kWidensE4m3.
RTC_FN u32 e4m3_to_fp16x2(u32 bytes, int half) {
  const Native<float, 2> x =
      half ? __builtin_amdgcn_cvt_pk_f32_fp8(bytes, true) : __builtin_amdgcn_cvt_pk_f32_fp8(bytes, false);
  return bit_cast<u32>(__builtin_amdgcn_cvt_pkrtz(x[0], x[1]));
}

// Never used: kPacksE4m3 and kAsyncCopy are false.
__device__ u32 pack_e4m3(float a, float b, float c, float d);
template <int kBytes, bool kReadOnce> struct DirectCopy;

// The compiler uses the slower flat instructions unless it is told a pointer's address space.
using SharedPointer = char __attribute__((address_space(3)))*;
RTC_FN SharedPointer to_shared(void* smem) { return (SharedPointer)smem; }
#define RTC_GLOBAL(pointer) ((char*)(char __attribute__((address_space(1)))*)u64(pointer))

template <class Words, bool kReadOnce = false>
RTC_FN Words load_global(const char* source) {
  using Global = const Native<u32, sizeof(Words) / 4> __attribute__((address_space(1)));
  return bit_cast<Words>(kReadOnce ? __builtin_nontemporal_load((Global*)source) : *(Global*)source);
}

template <class Words>
RTC_FN void store_shared(SharedPointer smem, const Words& words) {
  using Plain = Native<u32, sizeof(Words) / 4>;
  __builtin_amdgcn_sched_barrier(0);  // or the compiler pairs each load with its store, to save registers
  *(Plain __attribute__((address_space(3)))*)smem = bit_cast<Plain>(words);
}

// Of every 16 lanes, lane 4 r + n gives the address of elements 4 n to 4 n + 3 of row r of a 4 x 16 matrix of 16-bit
// elements. Lane c gets column c. Needs kTransposingLoads.
RTC_FN Vector<u32, 2> ds_read_transposed(const char* smem) {
#ifdef __gfx950__
  return bit_cast<Vector<u32, 2>>(
      __builtin_amdgcn_ds_read_tr16_b64_v4i16((Native<short, 4> __attribute__((address_space(3)))*)smem));
#else
  __builtin_trap();
#endif
}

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

// Needs a kMmaDepth of 2.
template <Dtype kType>
RTC_FN void mfma_16x16x32(float (&c)[4], const u32 (&a)[4], const u32 (&b)[4]) {
#ifdef __gfx950__
  using Operand = Native<typename Conditional<kType == Dtype::fp16, _Float16, __bf16>::Type, 8>;
  const Operand left = bit_cast<Operand>(a), right = bit_cast<Operand>(b);
  Native<float, 4> sum = bit_cast<Native<float, 4>>(c);
  if constexpr (kType == Dtype::fp16) sum = __builtin_amdgcn_mfma_f32_16x16x32_f16(left, right, sum, 0, 0, 0);
  else sum = __builtin_amdgcn_mfma_f32_16x16x32_bf16(left, right, sum, 0, 0, 0);
#pragma unroll
  for (int i = 0; i < 4; ++i) c[i] = sum[i];
#else
  __builtin_trap();
#endif
}

// Makes the compiler compute `x` before this point. It likes to put off products, even past barriers, and their
// operands then wait in registers.
RTC_FN void compute_now(float x) { asm volatile("" :: "v"(x)); }

// A number below kLanes from which many addresses follow. On RDNA they would spill if they were hoisted out of loops.
RTC_FN u32 for_addresses(u32 lane) {
  if constexpr (kLanes == 32) asm volatile("" : "+v"(lane));
  return lane % kLanes;
}

// An operand has 8 registers on RDNA 3, and 4 on RDNA 4.
template <Dtype kType, int kRegs>
RTC_FN void wmma_16x16x16(float (&c)[8], const u32 (&a)[kRegs], const u32 (&b)[kRegs]) {
  using Operand = Native<typename Conditional<kType == Dtype::fp16, _Float16, short>::Type, 2 * kRegs>;
  const Operand left = bit_cast<Operand>(a), right = bit_cast<Operand>(b);
  Native<float, 8> sum = bit_cast<Native<float, 8>>(c);
  if constexpr (kRegs == 8 && kType == Dtype::fp16) sum = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(left, right, sum);
  else if constexpr (kRegs == 8) sum = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(left, right, sum);
  else if constexpr (kType == Dtype::fp16) sum = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(left, right, sum);
  else sum = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(left, right, sum);
#pragma unroll
  for (int i = 0; i < 8; ++i) c[i] = sum[i];
}

}  // namespace rtc
