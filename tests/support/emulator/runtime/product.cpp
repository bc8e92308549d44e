#include "product.h"

#include "numbers.h"

namespace emulator {
namespace {

template <Format kFormat>
Column widen_16(const u32* words, int shift) {
  Words vector;
  memcpy(&vector, words, sizeof vector);
  return widen<kFormat, Column>(vector >> shift);
}

// FP8 is summed with about 14 bits of mantissa, and the rest is cut off.
Column shorten(Column sum) { return bit_cast<Column>(bit_cast<Words>(sum) & ~0u << (23 - 14)); }

template <Format kFormat, bool kTransposed>
void multiply_as(Column* c, const Left& a, const u32* b, int width) {
  constexpr int kPerWord = kFormat == Format::e4m3 ? 4 : 2, kBits = 32 / kPerWord, kDepth = 8 * kPerWord;
  Column left[kDepth];
  alignas(Column) float right[kPerWord][8 * kMaxWidth + 16];  // [element of the word][word], padded for the cache
  for (int e = 0; e < kPerWord; ++e) {
    for (int w = 0; w < 8; ++w) left[w * kPerWord + e] = widen_16<kFormat>(a.words[w], e * kBits);
    for (int w = 0; w < 8 * width; w += 16)
      *reinterpret_cast<Column*>(&right[e][w]) = widen_16<kFormat>(b + w, e * kBits);
  }
  for (int first = 0; first < width; first += 8) {
    Column sums[8] = {};
    for (int w = 0; w < 8; ++w)
#pragma GCC unroll 4
      for (int e = 0; e < kPerWord; ++e) {
        const int k = w * kPerWord + e;
#pragma GCC unroll 8
        for (int n = 0; n < 8; ++n)
          sums[n] += left[k] * (kTransposed ? right[n % 2][(k * width + first) / 2 + n / 2]
                                            : right[e][(first + n) * 8 + w]);
      }
#pragma GCC unroll 8
    for (int n = 0; n < 8; ++n) {
      const Column sum = c[first + n] + sums[n];
      c[first + n] = kFormat == Format::e4m3 ? shorten(sum) : sum;
    }
  }
}

}  // namespace

void multiply(Format format, Column* c, const Left& a, const u32* b, int width, bool transposed) {
  constexpr void (*kForms[3][2])(Column*, const Left&, const u32*, int) = {
      {multiply_as<Format::fp16, false>, multiply_as<Format::fp16, true>},
      {multiply_as<Format::bf16, false>, multiply_as<Format::bf16, true>},
      {multiply_as<Format::e4m3, false>, nullptr}};
  kForms[int(format)][transposed](c, a, b, width);
}

}  // namespace emulator
