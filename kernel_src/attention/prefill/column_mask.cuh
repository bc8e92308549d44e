// A column mask in prefill: which KV tiles a work tile visits, and which of their scores are masked.
//
// summarize_mask.cu writes a summary per KV tile, and one per group of kGroupTiles tiles. Compared with a work tile's
// query tokens, a summary shows whether a KV tile is fully masked, partly masked or unmasked. A warp tests 32 summaries
// at once.
#pragma once
#include "attention/prefill/mask_summary.cuh"
#include "attention/scores.cuh"
#include "attention/tile_scheduler.cuh"

namespace rtc {

// The mask as one work tile sees it.
template <int kKeys>
struct WorkMask {
  const ColumnMaskParams& mask;
  const WorkTile& work;

  RTC_FN const char* entry(const Tensor& t, int index, int last = 0) const {
    return at(t, work.slice.sequence, u32(work.first_head) / mask.query_heads, index, last);
  }

  RTC_FN Range rows(int level, int index, int which) const {
    return read<MaskSummary::Rows>(entry(mask.summaries[level], index, which));
  }

  // Whether a KV tile (level 0) or a group of them (level 1) is fully masked. A tile lies within one block of a block
  // mask.
  RTC_FN bool hides(int level, int index) const {
    bool is_hidden = false;
    if (level == 0 && mask.blocks.data)
      is_hidden = !is_set(mask.blocks, entry(mask.blocks, work.first_token / kMaskBlock, index / (kMaskBlock / kKeys)));
#pragma unroll
    for (int r = 0; r < 2; ++r)
      is_hidden |= rows(level, index, MaskSummary::always(r)).covers(work.first_token, work.slice.active_tokens);
    return is_hidden;
  }

  RTC_FN bool touches(int tile, int r) const {
    const Range ever = rows(0, tile, MaskSummary::ever(r));
    return ever.begin < work.first_token + work.slice.active_tokens && work.first_token < ever.end;
  }

  // Searches from one end of `tiles`, and drops from the range those that it finds fully masked. Returns a bit for each
  // of the 32 tiles at that end that is visible, or 0 if none is left.
  template <bool kBackwards>
  RTC_FN u32 find(Range& tiles) const {
    const auto find_visible = [&](int level, Range nodes) {
      const int n = lane(), node = kBackwards ? nodes.end - 1 - n : nodes.begin + n;
      return u32(ballot(n < min(nodes.size(), 32) && !hides(level, node)));
    };
    const auto drop = [](Range& nodes, int count) { kBackwards ? nodes.end -= count : nodes.begin += count; };
#pragma unroll 1
    while (!tiles.is_empty()) {
      if (const u32 visible = find_visible(0, tiles)) return visible;
      drop(tiles, 32);
      if (tiles.is_empty()) break;
      Range groups = {tiles.begin / kGroupTiles, ceil_div(tiles.end, kGroupTiles)};
      drop(groups, lowest_bit(find_visible(1, groups)));
      tiles = {max(tiles.begin, groups.begin * kGroupTiles), min(tiles.end, groups.end * kGroupTiles)};
    }
    return 0;
  }
};

// Whether a dense mask is known to be all true in a KV tile. Where its blocks are known, a work tile lies within one
// row of them, and a KV tile within one column.
RTC_FN bool is_in_unmasked_block(const PrefillParams& p, const WorkTile& work, int first_key) {
  const int row = work.first_token / kMaskBlock, column = first_key / kMaskBlock;
  return p.unmasked_blocks.data && read<u8>(at(p.unmasked_blocks, work.slice.sequence, work.first_head, row, column));
}

// Shrinks a work tile's keys so that its first and last KV tiles are not fully masked. A whole warp calls it.
template <int kKeys>
RTC_FN void trim_masked_tiles(WorkTile& work, const ColumnMaskParams& mask) {
  sync_warp();
  if (!work.exists() || work.valid.is_empty()) return;
  const WorkMask<kKeys> work_mask = {mask, work};
  Range tiles = {work.keys.begin / kKeys, work.keys.end / kKeys};
  const u32 first = work_mask.template find<false>(tiles);
  tiles.begin += lowest_bit(first);
  const u32 last = work_mask.template find<true>(tiles);
  tiles.end -= lowest_bit(last);
  sync_warp();
  if (lane() != 0) return;
  if (first) work.keys = {tiles.begin * kKeys, tiles.end * kKeys}; else work.drop_keys(kKeys);
}

// Iterates over the KV tiles of a work tile, skipping those that a column mask hides fully. A whole warp calls it.
template <int kKeys, bool kMasked>
struct TileWalk {
  u32 ahead = 0;  // a bit for each of the next tiles that is known to be visible

  // The first key of the tile after that of `key`, or the end of the work tile's keys.
  RTC_FN int after(int key, const PrefillParams& p, const WorkTile& work) {
    if constexpr (!kMasked) return key + kKeys;
    Range tiles = {key / kKeys + 1, work.keys.end / kKeys};
    if (!ahead) ahead = WorkMask<kKeys>{p.column_mask, work}.template find<false>(tiles);
    if (!ahead) return work.keys.end;
    const int hidden = lowest_bit(ahead);
    ahead = ahead >> hidden >> 1;
    return (tiles.begin + hidden) * kKeys;
  }
};

// The part of the mask that one KV tile's scores need, in shared memory.
template <int kKeys>
struct TileMask {
  alignas(16) HiddenRows hidden[2][kKeys];  // only the ranges that touch the query tokens are loaded
  bool touches[2];

  // A whole warp calls it. The caller then commits the copies and waits for them.
  RTC_FN void start_copy(const ColumnMaskParams& mask, const WorkTile& work, int key) {
    const WorkMask<kKeys> work_mask = {mask, work};
#pragma unroll 1
    for (int r = 0; r < 2; ++r) {
      const bool is_needed = !work.valid.is_empty() && work_mask.touches(key / kKeys, r);
      if (lane() == 0) touches[r] = is_needed;
      if (!is_needed) continue;
#pragma unroll 1
      for (int row = 2 * lane(); row < kKeys; row += 2 * kLanes) {
        AsyncCopy<16> copy;
        copy.start(&hidden[r][row], work_mask.entry(mask.hidden, r, key + row), true);
        copy.flush();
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
