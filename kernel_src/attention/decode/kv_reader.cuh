// How a decode warp loads a range of one head's keys and values into shared memory, tile by tile.
#pragma once
#include "attention/seq_slice.cuh"
#include "tile/pages.cuh"
#include "tile/transposed_tile.cuh"

namespace rtc {

template <Dtype kType, int kKeys, int kHeadDim, int kValueDim>
struct KvStage {
  template <int kWidth> static constexpr int kSlabBytes = kWidth * size_of(kType) > 64 ? 128 : 64;
  using K = SharedTile<kType, kKeys, kHeadDim, kSlabBytes<kHeadDim>>;
  using V = ValueTile<kType, kKeys, kValueDim, kSlabBytes<kValueDim>>;
  using KFill = typename K::template Fill<kKeys, kType, true>;
  using VFill = typename V::template Fill<kKeys, kType, true>;
  K k;
  V v;
  float k_scale[kKeys], v_scale[kKeys];  // filled only for per-token scales
};

// Lane r looks up row r of each tile, so a tile may start anywhere and span any number of pages. A kBlockSize of 0
// means that there is no block table, and the slice's cache row is its only page.
//
// With kLoadsAhead, a tile's copies stay in registers while the warp works on the previous tile.
template <class Stage, int kKeys, int kBlockSize, bool kTokenScales, bool kLoadsAhead>
struct KvReader {
  struct Copies {
    typename Stage::KFill k;
    typename Stage::VFill v;
    AsyncCopy<4> k_scale, v_scale;
  };

  const PagedKv& cache;
  const char* table_row;
  int head;
  Range slots;  // still to be read, counted along the table row
  Index entry;  // the page of this lane's row of the next tile
  bool saw_bad_page = false;
  Copies pending;  // with kLoadsAhead

  RTC_FN KvReader(const PagedKv& cache, const SeqSlice& slice, int head, Range keys)
      : cache(cache), table_row(at(cache.table.entries, slice.cache_row)), head(head),
        slots{slice.first_slot + keys.begin, slice.first_slot + keys.end},
        entry{u32(kBlockSize ? 0 : slice.cache_row)} {
    look_up();
  }

  // Rows past the end repeat the last one, so that every address is readable.
  RTC_FN u32 lane_slot() const { return min(slots.begin + lane() % kKeys, slots.end - 1); }
  RTC_FN u32 lane_offset() const { return kBlockSize ? lane_slot() % max(kBlockSize, 1) : lane_slot(); }

  RTC_FN void look_up() {
    if (!kBlockSize || slots.is_empty()) return;
    entry = load_page(cache.table.entries, table_row, lane_slot() / max(kBlockSize, 1));
  }

  RTC_FN bool is_bad_page() const { return !entry.is_below(cache.table.pages); }

  // Prefetches the next tile into L2, and advances past it.
  RTC_FN void prefetch_tile() {
    if (slots.is_empty()) return;
    if (!is_bad_page() && lane() < kKeys) {
      prefetch<Stage::K::kRowBytes>(at(cache.k, entry.low, lane_offset(), head));
      prefetch<Stage::V::kRowBytes>(at(cache.v, entry.low, lane_offset(), head));
    }
    slots.begin += kKeys;
    look_up();
  }

  // Starts to copy the next tile, if there is one, and commits a group of copies in any case.
  RTC_FN void fetch(Stage& stage) {
    const int count = slots.size();
    if (count > 0) {
      const u32 page = is_bad_page() ? 0 : entry.low, offset = lane_offset();
      saw_bad_page |= is_bad_page();
      slots.begin += kKeys;
      look_up();  // before the copies, or it would queue behind them
      Copies at_once;
      Copies& copies = kLoadsAhead ? pending : at_once;
      copies.k.start(stage.k, 0, at(cache.k, page, offset, head), {0, count});
      if (!kLoadsAhead) copies.k.flush();
      copies.v.start(stage.v, 0, at(cache.v, page, offset, head), {0, count});
      if constexpr (kTokenScales) {
        start_scale(copies.k_scale, stage.k_scale, cache.k_token_scale, page, offset);
        start_scale(copies.v_scale, stage.v_scale, cache.v_token_scale, page, offset);
      }
      if (!kLoadsAhead) flush_values_and_scales(copies);
    }
    commit_copies();
  }

  // Returns when this lane's part of the oldest tile is in its stage.
  template <int kStages>
  RTC_FN void wait(Stage& stage) {
    wait_for_copies<kStages - 1>();
    if constexpr (kLoadsAhead) pending.k.flush(), flush_values_and_scales(pending), fetch(stage);
  }

  // Once the whole warp is done with a stage.
  RTC_FN void release(Stage& stage) {
    if constexpr (!kLoadsAhead) fetch(stage);
  }

  RTC_FN bool skips(const Tensor& scales) const { return !kTokenScales || !scales.data || lane() >= kKeys; }

  RTC_FN void start_scale(AsyncCopy<4>& copy, float* smem_scales, const Tensor& scales, u32 page, u32 offset) const {
    if (!skips(scales)) copy.start(smem_scales + lane(), at(scales, page, offset, head), true);
  }

  RTC_FN void flush_values_and_scales(const Copies& copies) const {
    copies.v.flush();
    if (!skips(cache.k_token_scale)) copies.k_scale.flush();
    if (!skips(cache.v_token_scale)) copies.v_scale.flush();
  }
};

}  // namespace rtc
