// Widens small floats, one at a time or a vector at once.
#pragma once
#include "runtime.h"

namespace emulator {

// Word is u32 or a vector of them, and Float likewise. Bits above the code are ignored.
template <Format kFormat, class Float, class Word>
Float widen(Word code) {
  if constexpr (kFormat == Format::bf16) {
    return bit_cast<Float>(code << 16);
  } else {
    constexpr bool kHalf = kFormat == Format::fp16;
    constexpr u32 kSignBit = kHalf ? 15 : 7, kMantissaBits = kHalf ? 10 : 3, kBias = kHalf ? 15 : 7;
    const Word size = code & ((1u << kSignBit) - 1), aligned = size << (23 - kMantissaBits);
    const Word normal = aligned + ((127 - kBias) << 23);
    // A subnormal is read with the lowest normal exponent, and then loses the leading one that this gave it.
    const Float subnormal = bit_cast<Float>(normal + (1u << 23)) - bit_cast<float>((128 - kBias) << 23);
    const Word finite = size < 1u << kMantissaBits ? bit_cast<Word>(subnormal) : normal;
    const Word bits = size >= (kHalf ? 0x7c00u : 0x7fu) ? aligned | 0x7f800000 : finite;
    return bit_cast<Float>(bits | code >> kSignBit << 31);
  }
}

}  // namespace emulator
