// Applies RoPE: rotates the first channels of every head by the angles of its token's position.
#include "generated/spec.cuh"
#include "tile/rotated_copy.cuh"

namespace rtc {

RTC_FN u64 position_of(const ApplyRopeParams& p, const Token& token) {
  if (p.positions.data) return load_integer(p.positions, token.row, token.offset);
  return u64(p.starts.data && token.has_sequence() ? load_integer(p.starts, token.sequence) : 0) + token.index;
}

RTC_KERNEL(apply_rope, ApplyRopeParams, kWarps) {
  const u32 thread = warp_in_grid<kWarps>() * kLanes + lane();
  pdl_wait_and_launch_dependents();
  if (thread >= p.copy.threads) return;

  const ThreadCopy copy(p.copy, thread);
  copy.move(copy.token.row, copy.token.offset, position_of(p, copy.token));
}

}  // namespace rtc
