// What the emulator's runtime offers to kernels, and what a GPU compiler would have predefined.
// The work is done in the runtime, which is optimised once, so that each kernel builds quickly.
#pragma once

namespace emulator {

using u32 = unsigned;
using u64 = unsigned long long;

struct Thread {
  u32 block;
  int index, lane;
  char* shared;
};
extern Thread current;

enum class Format { fp16, bf16, e4m3 };

// numbers.cpp
float fp16_to_float(u32 bits);
u32 pack_fp16(float low, float high);
u32 pack_bf16(float low, float high);
u32 pack_e4m3(float a, float b, float c, float d);
u32 fma_fp16x2(u32 a, u32 b, u32 c);
u32 e4m3_to_fp16x2(u32 bytes);
u32 e4m3fnuz_to_fp16x2(u32 bytes);

// exchange.cpp
void sync_warp();
void shuffle(u32& word, u32 source);
void ballot(u64& bits);
void ldmatrix(u32* r, const void* row, bool transposed);
void stmatrix(const u32* r, void* row);
void movmatrix(u32& pair);
void ds_read_transposed(u32* r, const void* elements);

// mma.cpp
void mma_sync(Format format, float* c, const u32* a, const u32* b);
void mfma(Format format, float* c, const u32* a, const u32* b, bool flushes_subnormals);
void wmma(Format format, float* c, const u32* a, const u32* b, int registers);

// copies.cpp
struct Copy {
  void* to;
  u32 data[4], bytes, group;
};
void start_copy(Copy& copy, void* to, const char* source, int bytes, bool wanted);
void flush_copy(const Copy& copy);
void commit_copies();
void wait_for_copies(int pending);

// barriers.cpp
void sync_block();
void named_barrier_arrive(int id, int warps, bool waits);

// mbarrier.cpp
void mbarrier_init(u64* barrier, int arrivals);
void mbarrier_arrive(u64* barrier, int bytes);
void mbarrier_wait(u64* barrier, u32 parity);

// tma.cpp
void tma_load(void* to, const void* map, u64* barrier, int x, int y, int z, int w);

// wgmma.cpp
struct WgmmaForm {
  Format format;
  short width;
  bool transposed, transposed_a;
};
void wgmma_fence();
void wgmma_start(WgmmaForm form, float* c, const u32* a_registers, u64 a, u64 b, bool accumulates);
void wgmma_commit();
void wgmma_wait(int pending);

// scheduler.cpp
u32 shared_offset(const void* at, u64 bytes = 0);

}  // namespace emulator

#define __device__
#define __forceinline__ inline
extern "C" float fabsf(float) noexcept, fmaxf(float, float) noexcept, fminf(float, float) noexcept,
    rintf(float) noexcept, sqrtf(float) noexcept, tanhf(float) noexcept, fmaf(float, float, float) noexcept;
// For traced variants.
extern "C" float fmodf(float, float) noexcept, powf(float, float) noexcept, expf(float) noexcept, exp2f(float) noexcept,
    logf(float) noexcept, log2f(float) noexcept, log1pf(float) noexcept, sinf(float) noexcept, cosf(float) noexcept,
    floorf(float) noexcept;
