// Where the keys of a prefill tile lie in the cache, and how one warp copies a band of their rows.
#pragma once
#include "attention/tile_scheduler.cuh"
#include "tile/nvfp4.cuh"
#include "tile/pages.cuh"

namespace rtc {

template <int kKeys>
struct TokenScales { float k[kKeys], v[kKeys]; };

// K or V of a cache.
struct CacheSide { const Tensor &values, &groups; };

RTC_FN CacheSide keys_of(const PagedKv& cache) { return {cache.k, cache.k_groups}; }
RTC_FN CacheSide values_of(const PagedKv& cache) { return {cache.v, cache.v_groups}; }

// The cache location of one key, or of the nearest valid one, so that the address is always readable. plan_prefill.cu
// has checked the pages of the valid keys.
struct KeyRow {
  u32 page = 0, offset = 0;

  KeyRow() = default;

  RTC_FN KeyRow(const PagedKv& cache, const WorkTile& work, int key) {
    if (work.valid.is_empty()) return;
    const int slot = work.slice.first_slot + clamp(key, work.valid.begin, work.valid.end - 1);
    const CacheLocation location = locate_in_row(cache.table, work.slice.cache_row, slot);
    page = location.page, offset = location.offset;
  }

  RTC_FN const char* in(const Tensor& t, const WorkTile& work) const { return at(t, page, offset, work.kv_head); }
  RTC_FN StoredRow in(CacheSide of, const WorkTile& work) const { return {in(of.values, work), in(of.groups, work)}; }

  // Lane r has the location of row first + r of the tile that starts at `key`.
  template <class Fill, class Tile>
  RTC_FN void start(Fill& fill, Tile& tile, CacheSide from, const WorkTile& work, int key, int first) const {
    fill.start(tile, first, in(from, work), work.valid.counted_from(key + first));
  }

  // The same for per-token scales, in `count` lanes. The caller commits and waits.
  template <class Scales>
  RTC_FN void copy_scales(Scales& scales, const PagedKv& cache, const WorkTile& work, int key, int first,
                          int count) const {
    const auto copy = [&](float* to, const Tensor& from) {
      if (!from.data || lane() >= count) return;
      AsyncCopy<4> copy;
      const int row = first + lane();
      copy.start(to + row, in(from, work), work.valid.contains(key + row));
      copy.flush();
    };
    copy(scales.k, cache.k_token_scale);
    copy(scales.v, cache.v_token_scale);
  }
};

}  // namespace rtc
