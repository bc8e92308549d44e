// Makes a block mask of a variant's `keep`, so that prefill and the backward pass skip the tiles that it hides.
//
// A warp takes one block of kMaskBlock tokens and keys. Its lanes divide the keys, and it stops at the first token that
// sees one.
#include "attention/prefill/block_grid.cuh"
#include "attention/seq_slice.cuh"
#include "generated/spec.cuh"
#include "generated/variant.cuh"

namespace rtc {

constexpr int kTokensAtOnce = 4;

RTC_FN bool keeps_any(const VariantValues values, const SeqSlice& slice, int head, Range tokens, Range keys) {
#pragma unroll 1
  for (int first = tokens.begin; first < tokens.end; first += kTokensAtOnce) {
    bool is_kept = false;
#pragma unroll
    for (int n = 0; n < kTokensAtOnce * kMaskBlock / kLanes; ++n) {
      const int token = min(first + n % kTokensAtOnce, tokens.end - 1);
      const int key = min(keys.begin + n / kTokensAtOnce * kLanes + lane(), keys.end - 1);
      is_kept |= variant::apply(values, 0, slice.sequence, head, slice.position + token, key).is_kept;
    }
    if (warp_any(is_kept)) return true;
  }
  return false;
}

RTC_KERNEL(visible_blocks, VisibleBlocksParams, kWarps) {
  pdl_wait_and_launch_dependents();
  const auto [sequence, head, row, column] = MaskBlock::number(warp_in_grid<kWarps>(), p.grid);
  if (sequence >= p.grid.sequences) return;
  const SeqSlice slice = describe_tokens(p.batch, sequence, sequence, p.batch.q_len, {0, p.batch.q_len});
  const Range keys = slice.keys.within({column * kMaskBlock, (column + 1) * kMaskBlock});
  bool is_visible = false;
  if (!keys.is_empty()) {
    const Range seeing = {seeing_tokens(p.batch, slice, keys.begin).begin,
                          seeing_tokens(p.batch, slice, keys.end - 1).end};
    is_visible = keeps_any(p.variant, slice, head, seeing.within({row * kMaskBlock, (row + 1) * kMaskBlock}), keys);
  }
  if (lane() == 0) write(at(p.blocks, sequence, head, row, column), u8(is_visible));
}

}  // namespace rtc
