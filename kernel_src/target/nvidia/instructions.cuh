// NVIDIA instructions, sm_75 and later.
#pragma once
#include "generated/jit/structs.cuh"
#include "generated/target.cuh"

#define RTC_KERNEL(name, Params, warps) \
  extern "C" __global__ void __launch_bounds__(32 * (warps), 1) name(const __grid_constant__ Params p)

// Caps the registers per thread, so that under PDL the next kernel's blocks fit on the SM beside this one's.
#define RTC_KERNEL_MAXNREG(name, Params, warps, registers) \
  extern "C" __global__ void __maxnreg__(kPdl ? registers : 255) name(const __grid_constant__ Params p)

namespace rtc {

RTC_FN u32 thread_index() { return threadIdx.x; }
RTC_FN u32 block_index() { return blockIdx.x; }

RTC_FN char* shared_memory() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return dynamic_shared;
}

RTC_FN u32 shared_address(const void* smem) { return u32(__cvta_generic_to_shared(smem)); }

// Hides how an address was computed, so that constants added to it become immediate offsets and take no registers.
RTC_FN char* opaque(const char* smem) {
  u32 address = shared_address(smem);
  asm("" : "+r"(address));
  return static_cast<char*>(__cvta_shared_to_generic(address));
}

RTC_FN void sync_warp() { __syncwarp(); }
RTC_FN void sync_block() { __syncthreads(); }
RTC_FN u32 shuffle_word(u32 word, int source) { return __shfl_sync(~0u, word, source); }
RTC_FN u32 uniform(u32 word) { return shuffle_word(word, 0); }  // tells the compiler that all lanes agree
RTC_FN u64 ballot(bool condition) { return __ballot_sync(~0u, condition); }
RTC_FN int count_bits(u64 bits) { return __popcll(bits); }
RTC_FN void atomic_max(u32* at, u32 value) { atomicMax(at, value); }
RTC_FN u32 atomic_add(u32* at, u32 value) { return atomicAdd(at, value); }

// Adds kAtomicFloats values to global memory, and does not wait.
RTC_FN void atomic_add_floats(char* at, const float* x) {
  if constexpr (kAtomicFloats == 4)
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                 :: "l"(at), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]) : "memory");
  else
    asm volatile("red.global.add.f32 [%0], %1;" :: "l"(at), "f"(x[0]) : "memory");
}

// For signals between blocks: a fence and then a relaxed store releases, and a relaxed load and then a fence acquires.
RTC_FN void fence_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
RTC_FN void store_relaxed(u32* at, u32 value) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" :: "l"(at), "r"(value) : "memory");
}

RTC_FN u32 load_relaxed(const u32* at) {
  u32 value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(at) : "memory");
  return value;
}

// Named barriers 1 to 15. Waits until `warps` warps have arrived.
RTC_FN void named_barrier_sync(int id, int warps) {
  asm volatile("bar.sync %0, %1;" :: "r"(id), "r"(32 * warps) : "memory");
}

// Keeps in step the `warps` warps of the block that pass this `group`, which is below 16. It serves only the locality
// of their loads and orders no memory, so a target may do nothing.
RTC_FN void sync_for_locality(int group, int warps) { asm volatile("bar.sync %0, %1;" :: "r"(group), "r"(32 * warps)); }

RTC_FN void pdl_wait() {
  if constexpr (kPdl) asm volatile("griddepcontrol.wait;" ::: "memory");
}

RTC_FN void pdl_launch_dependents() {
  if constexpr (kPdl) asm volatile("griddepcontrol.launch_dependents;");
}

RTC_FN float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

RTC_FN float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

RTC_FN float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

RTC_FN float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

RTC_FN float fp16_to_float(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

// Two floats as fp16 or bf16 in one register, rounded to nearest-even.
template <Dtype kType>
RTC_FN u32 pack(float low, float high) {
  u32 pair;
  if constexpr (!kPacksBf16 && kType == Dtype::bf16)
    pair = round_to_bf16(low) | round_to_bf16(high) << 16;
  else if constexpr (!kPacksBf16)  // Turing, which also converts to fp16 only one value at a time
    asm("{ .reg .b16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high}; }"
        : "=r"(pair) : "f"(low), "f"(high));
  else if constexpr (kType == Dtype::fp16)
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

RTC_FN u32 fma_fp16x2(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Byte n of the result is byte (selector >> 4 n) % 8 of high:low.
RTC_FN u32 permute_bytes(u32 low, u32 high, u32 selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// The bits of `set` where `mask` has a 1, and those of `clear` elsewhere. Written with & and |, a constant mask becomes
// two constants and two instructions.
RTC_FN u32 select_bits(u32 mask, u32 set, u32 clear) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(set) : "r"(clear), "r"(mask));
  return set;
}

// Converts the two e4m3 values in a word's low half (0) or high half (1). Needs kWidensE4m3.
RTC_FN u32 e4m3_to_fp16x2(u32 bytes, int half) {
  u16 low, high;
  u32 pair;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(bytes));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(half ? high : low));
  return pair;
}

// Four floats as e4m3, the first in the lowest byte. It rounds to nearest-even and saturates. Needs kPacksE4m3.
RTC_FN u32 pack_e4m3(float a, float b, float c, float d) {
  u32 bytes;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "  mov.b32 %0, {low, high}; }" : "=r"(bytes) : "f"(a), "f"(b), "f"(c), "f"(d));
  return bytes;
}

RTC_FN u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// They name a pointer's address space, which only AMD's compiler needs.
using SharedPointer = char*;
RTC_FN SharedPointer to_shared(void* smem) { return static_cast<char*>(smem); }
#define RTC_GLOBAL(pointer) (pointer)

// Loads 4 or 16 bytes that pass through registers on their way to shared memory. kReadOnce marks them evict-first.
template <class Words, bool kReadOnce = false>
RTC_FN Words load_global(const char* source) {
  Words w;
  if constexpr (sizeof(Words) == 4)
    asm volatile("ld.global.cg.u32 %0, [%1];" : "=r"(w[0]) : "l"(source) : "memory");
  else if constexpr (kReadOnce)
    asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(source) : "memory");
  else
    asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(source) : "memory");
  return w;
}

template <class Words>
RTC_FN void store_shared(SharedPointer smem, const Words& words) { write(smem, words); }

// cp.async, with the members of RegisterCopy in target.cuh. Needs kAsyncCopy.
//
// 16-byte copies bypass L1, and kReadOnce marks them evict-first in L2. They bring their whole line into L2, which a
// row of 64 bytes shares with the next head's.
template <int kBytes, bool kReadOnce>
struct DirectCopy {
  // A constant `smem_offset`, in bytes, becomes the instruction's immediate offset.
  RTC_FN void start(void* smem, const char* source, bool wanted, int smem_offset = 0) {
    const u32 to = shared_address(smem) + smem_offset, bytes = wanted ? kBytes : 0;
    if constexpr (kBytes == 16 && kReadOnce)
      // threadIdx.y is 0. It stops ptxas from keeping part of the address in a uniform register, which
      // together with a cache policy it encodes as an illegal instruction (see test_compile.py).
      asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;"
                   :: "r"((shared_address(smem) ^ threadIdx.y) + smem_offset), "l"(source), "r"(bytes),
                      "l"(evict_first())
                   : "memory");
    else if constexpr (kBytes == 16)
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                   :: "r"(to), "l"(source), "r"(bytes) : "memory");
    else
      asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                   :: "r"(to), "l"(source), "n"(kBytes), "r"(bytes) : "memory");
  }

  RTC_FN void flush() const {}
};

// Prefetches a 16-byte aligned range of global memory into L2. It is a hint, and a target may do nothing.
template <int kBytes>
RTC_FN void prefetch(const char* source) {
  if constexpr (kBytes <= 128)
    asm volatile("prefetch.global.L2 [%0];" :: "l"(source));
  else if constexpr (kPdl)
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;"
                 :: "l"(source), "n"(kBytes), "l"(evict_first()));
}

// Closes a group of this lane's copies.
RTC_FN void commit_copies() {
  if constexpr (kAsyncCopy) asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most the newest kPending groups of this lane are unfinished.
template <int kPending>
RTC_FN void wait_for_copies() {
  if constexpr (kAsyncCopy) asm volatile("cp.async.wait_group %0;" :: "n"(kPending) : "memory");
}

// Four 8 x 8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed>
RTC_FN void ldmatrix(u32 (&r)[4], const void* smem_row) {
  if constexpr (kTransposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(smem_row)) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(smem_row)) : "memory");
}

// Two matrices, whose addresses lanes 0 to 15 give.
RTC_FN void ldmatrix(u32& first, u32& second, const void* smem_row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(first), "=r"(second) : "r"(shared_address(smem_row)) : "memory");
}

// Transposes an 8 x 8 matrix of 16-bit elements, of which each lane holds two.
RTC_FN u32 movmatrix(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Hints that only AMD's compiler needs.
RTC_FN void compute_now(float) {}
RTC_FN u32 for_addresses(u32 lane) { return lane; }

// Of fp16.
RTC_FN void mma_m16n8k8(float (&c)[4], u32 a0, u32 a1, u32 b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(b));
}

// Needs kMultipliesBf16, also for fp16.
template <Dtype kType>
RTC_FN void mma_m16n8k16(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#define RTC_MMA(type)                                                             \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "     \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"  \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                   \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kType == Dtype::fp16) RTC_MMA("f16"); else RTC_MMA("bf16");
#undef RTC_MMA
}

}  // namespace rtc
