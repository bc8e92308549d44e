// Classifies the blocks of a dense mask. Attention skips one that is all false, and prefill does not read the mask
// again in one that is all true.
//
// A warp takes one block of kMaskBlock tokens and keys, and stops once it has seen both values.
#include "attention/prefill/block_grid.cuh"
#include "generated/spec.cuh"

namespace rtc {

// A zero byte is the only one whose top bit is clear and becomes set by subtracting 1, unless a lower byte is zero too.
RTC_FN bool has_zero_byte(u32 bytes) { return (bytes - 0x01010101 & ~bytes & 0x80808080) != 0; }

struct Seen {
  bool some_true = false, some_false = false;

  RTC_FN void add(u8 byte) { some_true |= byte != 0, some_false |= byte == 0; }

  RTC_FN void add(const Vector<u32, 4>& bytes) {
#pragma unroll
    for (int i = 0; i < 4; ++i) some_true |= bytes[i] != 0, some_false |= has_zero_byte(bytes[i]);
  }
};

// Reads `tokens` rows of `width` chunks, the first of which is at `corner`. All lanes get the result.
template <class Chunk>
RTC_FN Seen read_block(const char* corner, i64 token_stride, i64 chunk_stride, int tokens, int width) {
  constexpr int kAtOnce = sizeof(Chunk) == 1 ? 32 : 8, kRowChunks = kMaskBlock / sizeof(Chunk);
  Seen seen;
#pragma unroll 1
  for (int first = 0; first < tokens * kRowChunks && !(seen.some_true && seen.some_false); first += kAtOnce * kLanes) {
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      const u32 chunk = first + n * kLanes + lane();
      const int token = min<int>(chunk / kRowChunks, tokens - 1), column = min<int>(chunk % kRowChunks, width - 1);
      seen.add(read<Chunk>(corner + token * token_stride + column * chunk_stride));
    }
    seen = {warp_any(seen.some_true), warp_any(seen.some_false)};
  }
  return seen;
}

RTC_KERNEL(dense_mask_blocks, DenseMaskBlocksParams, kWarps) {
  pdl_wait_and_launch_dependents();
  const auto [sequence, head, row, column] = MaskBlock::number(warp_in_grid<kWarps>(), p.grid);
  if (sequence >= p.grid.sequences) return;
  const int tokens = min(p.tokens - row * kMaskBlock, kMaskBlock), keys = min(p.keys - column * kMaskBlock, kMaskBlock);
  Seen seen;
  if (keys > 0) {
    const char* corner = at(p.mask, sequence, head, row * kMaskBlock, column * kMaskBlock);
    seen = p.has_vector_rows && keys % 16 == 0
               ? read_block<Vector<u32, 4>>(corner, p.mask.stride[2], 16, tokens, keys / 16)
               : read_block<u8>(corner, p.mask.stride[2], p.mask.stride[3], tokens, keys);
  }
  if (lane() != 0) return;
  write(at(p.visible, sequence, head, row, column), u8(seen.some_true));
  write(at(p.unmasked, sequence, head, row, column), u8(!seen.some_false));
}

}  // namespace rtc
