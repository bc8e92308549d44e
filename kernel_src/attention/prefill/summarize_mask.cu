// Prepares a column mask for prefill (column_mask.cuh). A block takes one group of KV tiles of one head, and its warps
// divide the tiles. They bring each key's ranges to one form, and summarise each tile and then the group.
#include "attention/prefill/mask_summary.cuh"
#include "generated/ops/attention/mask_summary.cuh"
#include "generated/spec.cuh"
#include "tile/tensor.cuh"

namespace rtc {

constexpr Range kAllRows = {0, kMaxLength}, kNoRows = {kMaxLength, 0};
constexpr MaskSummary kOfNoKeys = {{{kAllRows}, {kAllRows}, {kNoRows}, {kNoRows}}};
static_assert(kGroupTiles * sizeof(MaskSummary) <= kSharedBytes && kGroupTiles <= kLanes);

RTC_FN void combine(MaskSummary& summary, int r, Range always, Range ever) {
  Range &all = summary.rows[MaskSummary::always(r)], &any = summary.rows[MaskSummary::ever(r)];
  all = {max(all.begin, always.begin), min(all.end, always.end)};
  any = {min(any.begin, ever.begin), max(any.end, ever.end)};
}

RTC_FN MaskSummary reduce_lanes(MaskSummary summary) {
#pragma unroll 1
  for (int bit = kLanes / 2; bit > 0; bit /= 2)
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto other = [&](int which) { return shuffle<Range>(summary.rows[which], lane() ^ bit); };
      const Range always = other(MaskSummary::always(r));
      combine(summary, r, always, other(MaskSummary::ever(r)));
    }
  return summary;
}

RTC_FN MaskSummary summarize_tile(const SummarizeMaskParams& p, int sequence, int head, int tile) {
  MaskSummary summary = kOfNoKeys;
#pragma unroll 4
  for (int key = tile * p.tile_keys + lane(); key < (tile + 1) * p.tile_keys; key += kLanes)
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto side = [&](const Tensor& t, int open) {
        return t.data ? int(clamp<i64>(load_integer(t, sequence, head, key), 0, kMaxLength)) : open;
      };
      Range rows = {};
      if (key < p.keys && r < p.ranges) rows = {side(p.begins[r], 0), side(p.ends[r], kMaxLength)};
      write(at(p.mask.hidden, sequence, head, r, key), HiddenRows{u32(rows.begin), u32(max(rows.size(), 0))});
      if (key < p.keys) combine(summary, r, rows, rows.is_empty() ? Range(kNoRows) : rows);
    }
  return reduce_lanes(summary);
}

RTC_KERNEL(summarize_mask, SummarizeMaskParams, kWarps) {
  MaskSummary* const of_tiles = reinterpret_cast<MaskSummary*>(shared_memory());
  const u32 row = block_index() / p.groups, group = block_index() % p.groups;
  const int sequence = row / p.heads, head = row % p.heads;
  pdl_wait_and_launch_dependents();
#pragma unroll 1
  for (int n = warp_in_block(); n < kGroupTiles; n += kWarps) {
    const int tile = group * kGroupTiles + n;
    const bool exists = tile * p.tile_keys < p.keys;
    const MaskSummary summary = exists ? summarize_tile(p, sequence, head, tile) : MaskSummary(kOfNoKeys);
    if (lane() == 0) of_tiles[n] = summary;
    if (lane() == 0 && exists) write(at(p.mask.summaries[0], sequence, head, tile), summary);
  }
  sync_block();
  if (warp_in_block() > 0) return;
  const MaskSummary summary = reduce_lanes(of_tiles[lane() % kGroupTiles]);
  if (lane() == 0) write(at(p.mask.summaries[1], sequence, head, group), summary);
}

}  // namespace rtc
