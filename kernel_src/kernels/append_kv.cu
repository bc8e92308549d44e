// Writes new tokens into a paged cache. A warp takes the key or the value of one head of one token.
#include "generated/spec.cuh"
#include "tile/rows.cuh"

namespace rtc {

RTC_KERNEL(append_kv, AppendParams, kWarps) {
  const u32 warp = warp_in_grid<kWarps>(), token = warp / 2 / p.heads, head = warp / 2 % p.heads;
  const AppendSide& side = p.sides[warp % 2];
  follow_previous_kernel();
  if (token >= p.tokens) return;

  const u64 slot = load_integer(p.slots, token);
  if (slot >= u64(p.capacity)) return;  // negative ones too
  const u64 page = slot / p.block_size, offset = slot % p.block_size;
  const Row from = row_of(side.source, 0, token, head, side.width);
  const Row to = row_of(side.cache, page, offset, head, side.width);
  Row scales = row_of(side.scale, page, offset, head, side.width);
  float scale = side.scale.value;

  if (p.dynamic) {
    scale = scale_for(row_magnitude(from, 0), p.largest);
    if (lane() == 0) write(scales.data, scale);
    scales.data = nullptr;
  }
  for (int first = 4 * lane(); first < side.width; first += kWarpValues)
    convert_quad(to, from, first, load_scales(scales, scale, first), side.scaling);
}

}  // namespace rtc
