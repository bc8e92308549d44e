// What only AMD has.
#pragma once
#include "common.cuh"

namespace rtc {

inline void named_barrier_sync(int, int) { sync_block(); }

inline u32 from_neighbour(u32 word) { return shuffle_word(word, thread_index() ^ 1); }
inline u32 from_other_half(u32 word) { return shuffle_word(word, thread_index() ^ 16); }

inline Vector<u32, 2> ds_read_transposed(const char* smem) {
  Vector<u32, 2> words;
  emulator::ds_read_transposed(words.v, smem);
  return words;
}

template <Dtype kType, int kRegs>
void wmma_16x16x16(float (&c)[8], const u32 (&a)[kRegs], const u32 (&b)[kRegs]) {
  emulator::wmma(emulated_format<kType>(), c, a, b, kRegs);
}

template <Dtype kType>
void mfma_16x16x16(float (&c)[4], const u32 (&a)[2], const u32 (&b)[2]) {
  emulator::mfma(emulated_format<kType>(), c, a, b, FLUSHES_SUBNORMALS);
}

// Every lane has 8 values of k where 16x16x16 gives it 4, so it is the sum of two of those.
template <Dtype kType>
void mfma_16x16x32(float (&c)[4], const u32 (&a)[4], const u32 (&b)[4]) {
  for (int half = 0; half < 4; half += 2) emulator::mfma(emulated_format<kType>(), c, a + half, b + half, false);
}

}  // namespace rtc
