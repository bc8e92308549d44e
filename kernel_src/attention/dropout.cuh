// Which softmax weights dropout keeps: a hash of the seed and of (sequence, head, token, key), with no state. Each
// weight has its own hash, so the pattern is the same in any layout. ops/attention/dropout.py has it for the CPU.
#pragma once
#include "generated/ops/attention/params.cuh"
#include "tile/tensor.cuh"

namespace rtc {

struct DropoutPattern {
  u32 offset, salt, threshold;

  // SplitMix64 gives each head its two words.
  RTC_FN DropoutPattern(const DropoutParams& dropout, u32 sequence, u32 head) : threshold(dropout.threshold) {
    u64 x = (u64(load_integer(dropout.seed, 0)) + 1) * 0x9e3779b97f4a7c15 + (u64(sequence) << 32 | head);
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    x ^= x >> 31;
    offset = x, salt = x >> 32;
  }

  RTC_FN bool keeps(u32 token, u32 key) const {
    u32 x = token * 0x9e3779b1 + key + offset;
    x = (x ^ x >> 16) * 0x7feb352d;
    x = (x ^ x >> 15 ^ salt) * 0x846ca68b;
    return x >= threshold;
  }
};

}  // namespace rtc
