// Copies tokens from one array to another, applying RoPE to their first channels on the way.
#pragma once
#include "tile/rope.cuh"
#include "tile/tokens.cuh"

namespace rtc {

// Channels [begin, end) of a head. A thread takes the first four, or fewer at the end of a half.
struct Channels {
  u32 begin, end;

  RTC_FN Row of(char* head, const Tensor& t) const {
    return {head + begin * t.stride[3], t.stride[3], i64(end) - begin, t.dtype};
  }
};

// One thread's part of the copy: two groups of four channels, in up to kHeadsPerThread heads of one token. The channels
// that are not rotated are divided into two halves as well, so that accesses are always coalesced.
struct ThreadCopy {
  const RotatedCopy& copy;
  Token token;
  u32 head, heads;
  Channels low, high;
  bool is_rotated;

  RTC_FN ThreadCopy(const RotatedCopy& copy, u32 thread) : copy(copy) {
    const u32 groups = ceil_div<u32>(copy.heads, kHeadsPerThread), group = thread / copy.threads_per_head;
    token = Token::number(group / groups, copy.tokens);
    head = group % groups * kHeadsPerThread;
    heads = min<u32>(copy.heads - head, kHeadsPerThread);

    const u32 half = copy.rotation.half, rotated = 2 * copy.rotation.pairs;
    const u32 in_head = thread % copy.threads_per_head, rotated_threads = ceil_div(half, 4u);
    if (in_head < rotated_threads) {
      low = {4 * in_head, half};
      high = {4 * in_head + half, rotated};
    } else {
      low = {rotated + 4 * (in_head - rotated_threads), copy.width};
      high = {low.begin + 4 * (copy.threads_per_head - rotated_threads), copy.width};
    }
    is_rotated = in_head < rotated_threads && token.has_sequence();
  }

  // Copies the thread's channels to result[i][j].
  RTC_FN void move(u32 i, u32 j, u64 position) const {
    char* from = at(copy.source, token.row, token.offset, head);
    char* to = at(copy.result, i, j, head);
    if (!is_rotated && from == to && copy.source.stride[2] == copy.result.stride[2] &&
        copy.source.stride[3] == copy.result.stride[3])
      return;
    copy.is_dense ? move_dense(to, from, position) : move_strided(to, from, position);
  }

  RTC_FN RopeAngles angles_at(u64 position) const { return {copy.rotation, is_rotated ? position : ~0ull, low.begin}; }

  // Issues all loads before the first is used, which the branches of a `Row` would prevent.
  RTC_FN void move_dense(char* to, const char* from, u64 position) const {
    using Stored = Vector<u16, 4>;
    u64 lows[kHeadsPerThread], highs[kHeadsPerThread];
#pragma unroll
    for (u32 h = 0; h < kHeadsPerThread; ++h) {
      const char* source = from + min(h, heads - 1) * copy.source.stride[2];
      lows[h] = read<u64>(source + 2 * low.begin);
      highs[h] = read<u64>(source + 2 * high.begin);
    }
    const RopeAngles angles = angles_at(position);
    const Dtype type = copy.source.dtype == Dtype::fp16 ? Dtype::fp16 : Dtype::bf16;  // prunes the other types
    const auto same = [](u32 bits) { return bits; };
#pragma unroll
    for (u32 h = 0; h < kHeadsPerThread; ++h) {
      if (h >= heads) continue;
      Bits4 x = map<u32>(bit_cast<Stored>(lows[h]), same), y = map<u32>(bit_cast<Stored>(highs[h]), same);
      if (is_rotated) angles.apply(x, y, type);
      write(to + h * copy.result.stride[2] + 2 * low.begin, map<u16>(x, same));
      write(to + h * copy.result.stride[2] + 2 * high.begin, map<u16>(y, same));
    }
  }

  RTC_FN void move_strided(char* to, char* from, u64 position) const {
    const RopeAngles angles = angles_at(position);
#pragma unroll 1
    for (u32 h = 0; h < heads; ++h, from += copy.source.stride[2], to += copy.result.stride[2]) {
      Bits4 x = low.of(from, copy.source).load_bits(0), y = high.of(from, copy.source).load_bits(0);
      if (is_rotated) angles.apply(x, y, copy.source.dtype);
      low.of(to, copy.result).store_bits(0, x);
      high.of(to, copy.result).store_bits(0, y);
    }
  }
};

}  // namespace rtc
