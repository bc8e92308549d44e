// Writes new tokens into a paged cache. The two sides are keys and values, or the latent and rope parts of MLA.
#include "generated/spec.cuh"
#include "kv_cache/append.cuh"

namespace rtc {

// A decode step waits for this, with cold caches. So it runs few instructions, and loads the row beside the slot.
RTC_FN void copy_row(const AppendParams& p, Append& append, const AppendSideParams& side) {
#pragma unroll 1
  for (u32 byte = 16 * lane(); byte < side.copied_bytes; byte += 16 * kLanes) {
    const auto chunk = read<Vector<u32, 4>>(append.source(side).data + byte);
    if (append.find_slot(p)) write(append.cache(side).data + byte, chunk);
  }
}

RTC_KERNEL(append_kv, AppendParams, kWarps) {
  Append append;
  pdl_wait_and_launch_dependents();
  if (!append.find_token(p, warp_in_grid<kWarps>())) return;

  const AppendSideParams& side = p.sides[append.side];
  if (side.copied_bytes) return copy_row(p, append, side);
  if (!append.find_slot(p)) return;
  const Row from = append.source(side), to = append.cache(side);
  Row scales = append.scales(side);
  float scale = side.scale.value;

  if (p.dynamic != Dynamic::off && scales.data) {
    const auto fit = [&](const AppendSideParams& s) { return scale_for(row_amax(append.source(s), 0), s.largest); };
    const bool is_shared = p.dynamic == Dynamic::shared;
    scale = fit(side);
    if (is_shared) scale = fmaxf(scale, fit(p.sides[1 - append.side]));
    if (lane() == 0 && !(is_shared && append.side == 1)) write(scales.data, scale);
    scales.data = nullptr;
  }
  if (side.groups.data)
    return append.nvfp4(side).store([&](int first) {
      const float divisor = load_scales(scales, scale, first)[0];
      return map<float>(from.load(first), [&](float x) { return x / divisor; });
    });
  for (int first = 4 * lane(); first < side.width; first += kWarpValues)
    convert4(to, from, first, load_scales(scales, scale, first), side.scaling);
}

}  // namespace rtc
