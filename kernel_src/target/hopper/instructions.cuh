// What sm_90a adds to nvidia/instructions.cuh: mbarriers, TMA and wgmma.
#pragma once
#include "generated/wgmma.cuh"
#include "target/nvidia/instructions.cuh"

namespace rtc {

// Register reallocation between warpgroups. Every warp of a warpgroup gives up registers, or waits for more.
template <int kCount>
RTC_FN void warpgroup_reg_dealloc() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(kCount)); }
template <int kCount>
RTC_FN void warpgroup_reg_alloc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(kCount)); }

// True in one lane of a converged warp. Under any other predicate, ptxas wraps each TMA instruction in a loop over
// lanes.
RTC_FN bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Counts towards a named barrier as named_barrier_sync does, but does not wait.
RTC_FN void named_barrier_arrive(int id, int warps) {
  asm volatile("bar.arrive %0, %1;" :: "r"(id), "r"(32 * warps) : "memory");
}

// Lives in shared memory. A phase completes when all its arrivals, and all the bytes that they expect, have come.
struct Mbarrier {
  u64 state;

  RTC_FN void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  RTC_FN void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(this)) : "memory");
  }

  // The copies may be issued before or after this.
  RTC_FN void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :: "r"(shared_address(this)), "r"(bytes) : "memory");
  }

  // Returns once the current phase's parity differs from `parity`.
  RTC_FN void wait(u32 parity) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 "  @!done bra again; }"
                 :: "r"(shared_address(this)), "r"(parity) : "memory");
  }
};

// Orders this thread's ordinary accesses to shared memory before later ones by wgmma or TMA.
RTC_FN void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

RTC_FN void prefetch_tensor_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map)); }

// Copies the map's box at (x, y, z, w), innermost first, with the 128-byte swizzle. Elements outside the tensor arrive
// as zeros, and count towards the barrier's bytes like any other. `read_once` marks the box evict-first in L2.
RTC_FN void tma_load(void* smem, const TensorMap& map, Mbarrier& barrier, int x, int y, int z, int w,
                     bool read_once = false) {
#define RTC_TMA_LOAD(hint, policy, ...)                                                                      \
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes" hint            \
               " [%0], [%1, {%3, %4, %5, %6}], [%2]" policy ";"                                              \
               :: "r"(shared_address(smem)), "l"(&map), "r"(shared_address(&barrier)), __VA_ARGS__ : "memory")
  if (read_once) RTC_TMA_LOAD(".L2::cache_hint", ", %7", "r"(x), "r"(y), "r"(z), "r"(w), "l"(evict_first()));
  else RTC_TMA_LOAD("", "", "r"(x), "r"(y), "r"(z), "r"(w));
#undef RTC_TMA_LOAD
}

// Prefetches such a box into L2.
RTC_FN void tma_prefetch(const TensorMap& map, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];"
               :: "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w));
}

// Has TMA add floats from shared to global memory. It returns once they have been read, or with `is_awaited` added.
RTC_FN void tma_add_floats(char* to, const void* smem, u32 bytes, bool is_awaited) {
  if (is_awaited) asm volatile("fence.proxy.async.global;" ::: "memory");
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2; cp.async.bulk.commit_group;"
               :: "l"(to), "r"(shared_address(smem)), "r"(bytes) : "memory");
  if (is_awaited) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  else asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// The inverse of ldmatrix.
template <bool kTransposed>
RTC_FN void stmatrix(const u32 (&r)[4], void* smem_row) {
#define RTC_STMATRIX(form)                                                              \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" form ".shared.b16 [%4], {%0, %1, %2, %3};" \
               :: "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(shared_address(smem_row)) : "memory")
  if constexpr (kTransposed) RTC_STMATRIX(".trans"); else RTC_STMATRIX("");
#undef RTC_STMATRIX
}

// A group of wgmma is issued as: fence, the instructions, commit. A later wait leaves at most the newest kPending
// groups unfinished. Until a group has finished, its registers and shared tiles are in use.
RTC_FN void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
RTC_FN void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
RTC_FN void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(kPending) : "memory"); }

// Keeps the compiler from moving a use of the register across a wgmma fence or wait.
RTC_FN void fence_operand(float& x) { asm volatile("" : "+f"(x) :: "memory"); }
RTC_FN void fence_operand(u32& x) { asm volatile("" : "+r"(x) :: "memory"); }

// c[64][kWidth] = a[64][32 bytes] b[32 bytes][kWidth] + (accumulates ? c : 0), for fp16, bf16 or e4m3.
// `c` is this thread's kWidth / 2 accumulators, `a` a descriptor or four registers, and `b` a descriptor. A
// descriptor's tile is K-major, unless kTransposed (for `b`) or kTransposedA makes it MN-major, which needs a 16-bit
// type.
template <int kWidth>
struct Wgmma;

#define RTC_WGMMA(width, c_list, shape_and_types, a, b, accumulates, signs, ...)                            \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " accumulates ", 0; wgmma.mma_async.sync.aligned.m64n" #width \
               shape_and_types " {" c_list "}, " a ", " b ", p, " signs "; }"                     \
               : RTC_ACCUMULATORS_##width(c) : __VA_ARGS__)

#define RTC_WGMMA_BY_TYPE(width, c_list, a, b, accumulates, transposes, ...)                                 \
  if constexpr (kType == Dtype::fp16)                                                                        \
    RTC_WGMMA(width, c_list, "k16.f32.f16.f16", a, b, accumulates, "1, 1, " transposes, __VA_ARGS__);        \
  else if constexpr (kType == Dtype::bf16)                                                                   \
    RTC_WGMMA(width, c_list, "k16.f32.bf16.bf16", a, b, accumulates, "1, 1, " transposes, __VA_ARGS__);      \
  else                                                                                                       \
    RTC_WGMMA(width, c_list, "k32.f32.e4m3.e4m3", a, b, accumulates, "1, 1", __VA_ARGS__)

// x0 to x6 name the operands that follow the accumulators.
#define RTC_DEFINE_WGMMA(width, c_list, x0, x1, x2, x3, x4, x5, x6)                                          \
  template <>                                                                                                \
  struct Wgmma<width> {                                                                                      \
    template <Dtype kType, bool kTransposed, bool kTransposedA = false>                                      \
    static RTC_FN void start(float* c, u64 a, u64 b, bool accumulates) {                                     \
      RTC_WGMMA_BY_TYPE(width, c_list, x3, x0, x1, x4 ", " x2, "l"(b), "r"(int(accumulates)),                \
                        "n"(int(kTransposed)), "l"(a), "n"(int(kTransposedA)));                              \
    }                                                                                                        \
    template <Dtype kType, bool kTransposed>                                                                 \
    static RTC_FN void start(float* c, const u32 (&a)[4], u64 b, bool accumulates) {                         \
      RTC_WGMMA_BY_TYPE(width, c_list, "{" x3 ", " x4 ", " x5 ", " x6 "}", x0, x1, x2, "l"(b),               \
                        "r"(int(accumulates)), "n"(int(kTransposed)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])); \
    }                                                                                                        \
  };

RTC_FOR_EACH_WGMMA_WIDTH(RTC_DEFINE_WGMMA)

}  // namespace rtc
