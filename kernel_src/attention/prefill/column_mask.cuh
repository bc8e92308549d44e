// A column mask in prefill: which tiles of keys an item visits, and which of their scores are hidden.
//
// summarize_mask.cu sums up each tile, and each group of kGroupTiles tiles. Against an item's tokens, a summary
// shows that a tile is hidden, whole or neither. A warp looks at 32 summaries at once.
#pragma once
#include "attention/prefill/mask_summary.cuh"
#include "attention/scores.cuh"
#include "attention/tile_scheduler.cuh"

namespace rtc {

// The mask as one item sees it.
template <int kKeys>
struct ItemMask {
  const ColumnMask& mask;
  const Work& work;

  RTC_FN const char* entry(const Tensor& t, int index, int last = 0) const {
    return at(t, work.task.sequence, u32(work.first_head) / mask.query_heads, index, last);
  }

  RTC_FN Range rows(int level, int index, int which) const {
    return read<MaskSummary::Rows>(entry(mask.summaries[level], index, which));
  }

  // Of a tile at level 0, and of a group at level 1. Tiles lie within one block of a block mask.
  RTC_FN bool hides(int level, int index) const {
    bool is_hidden = false;
    if (level == 0 && mask.blocks.data)
      is_hidden = !is_set(entry(mask.blocks, work.first_token / kMaskBlock, index / (kMaskBlock / kKeys)));
#pragma unroll
    for (int r = 0; r < 2; ++r)
      is_hidden |= rows(level, index, MaskSummary::always(r)).covers(work.first_token, work.task.live);
    return is_hidden;
  }

  RTC_FN bool is_set(const char* flag) const {
    const Dtype type = mask.blocks.dtype;
    return type == Dtype::boolean ? read<u8>(flag) : type == Dtype::int32 ? read<u32>(flag) : read<u64>(flag);
  }

  RTC_FN bool touches(int tile, int r) const {
    const Range ever = rows(0, tile, MaskSummary::ever(r));
    return ever.begin < work.first_token + work.task.live && work.first_token < ever.end;
  }

  // Looks from one end of `tiles`, and drops those that it has found hidden. Returns a bit for each of the 32 at that
  // end that is not, or 0 if none is left.
  template <bool kBackwards>
  RTC_FN u32 find(Range& tiles) const {
    const auto survey = [&](int level, Range nodes) {
      const int n = lane(), node = kBackwards ? nodes.end - 1 - n : nodes.begin + n;
      return u32(ballot(n < min(nodes.size(), 32) && !hides(level, node)));
    };
    const auto drop = [](Range& nodes, int count) { kBackwards ? nodes.end -= count : nodes.begin += count; };
#pragma unroll 1
    while (!tiles.is_empty()) {
      if (const u32 shown = survey(0, tiles)) return shown;
      drop(tiles, 32);
      if (tiles.is_empty()) break;
      Range groups = {tiles.begin / kGroupTiles, ceil_div(tiles.end, kGroupTiles)};
      drop(groups, lowest_bit(survey(1, groups)));
      tiles = {max(tiles.begin, groups.begin * kGroupTiles), min(tiles.end, groups.end * kGroupTiles)};
    }
    return 0;
  }
};

// Makes an item's span start and end with tiles that are not hidden. A whole warp calls it.
template <int kKeys>
RTC_FN void trim_span(Work& work, const ColumnMask& mask) {
  sync_warp();
  if (!work.exists() || work.trusted.is_empty()) return;
  const ItemMask<kKeys> item = {mask, work};
  Range tiles = {work.span.begin / kKeys, work.span.end / kKeys};
  const u32 first = item.template find<false>(tiles);
  tiles.begin += lowest_bit(first);
  const u32 last = item.template find<true>(tiles);
  tiles.end -= lowest_bit(last);
  sync_warp();
  if (lane() != 0) return;
  if (first) work.span = {tiles.begin * kKeys, tiles.end * kKeys}; else work.drop_keys(kKeys);
}

// The tiles of an item's span, less those that a column mask hides. A whole warp walks together.
template <int kKeys, bool kMasked>
struct TileWalk {
  u32 ahead = 0;  // a bit for each of the next tiles that is known not to be hidden

  // The first key of the tile after that of `key`, or the end of the span.
  RTC_FN int after(int key, const Prefill& p, const Work& work) {
    if constexpr (!kMasked) return key + kKeys;
    Range tiles = {key / kKeys + 1, work.span.end / kKeys};
    if (!ahead) ahead = ItemMask<kKeys>{p.column_mask, work}.template find<false>(tiles);
    if (!ahead) return work.span.end;
    const int hidden = lowest_bit(ahead);
    ahead = ahead >> hidden >> 1;
    return (tiles.begin + hidden) * kKeys;
  }
};

// What a tile's scores need of the mask, in shared memory.
template <int kKeys>
struct TileMask {
  alignas(16) HiddenRows hidden[2][kKeys];  // only the ranges that touch the item's tokens are loaded
  bool touches[2];

  // A whole warp calls it, and then commits and waits.
  RTC_FN void start_copy(const ColumnMask& mask, const Work& work, int key) {
    const ItemMask<kKeys> item = {mask, work};
#pragma unroll 1
    for (int r = 0; r < 2; ++r) {
      const bool is_needed = !work.trusted.is_empty() && item.touches(key / kKeys, r);
      if (lane() == 0) touches[r] = is_needed;
      if (!is_needed) continue;
#pragma unroll 1
      for (int row = 2 * lane(); row < kKeys; row += 2 * kLanes) {
        AsyncCopy<16> copy;
        copy.start(&hidden[r][row], item.entry(mask.hidden, r, key + row), true);
        copy.release();
      }
    }
  }

  template <class Scores>
  RTC_FN void hide(const Scores& scores) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (!touches[r]) continue;
      const auto tokens = scores.per_query([](const Query& query) { return query.token; });
      scores.update([&](float x, int c, int row) { return hidden[r][row].contains(tokens[c]) ? -kInf : x; });
    }
  }
};

}  // namespace rtc
