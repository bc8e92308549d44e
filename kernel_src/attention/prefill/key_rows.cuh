// Where the keys of a prefill tile lie, and how one warp copies a band of them.
#pragma once
#include "attention/tile_scheduler.cuh"
#include "tile/pages.cuh"
#include "tile/shared_tile.cuh"

namespace rtc {

template <int kKeys>
struct TokenScales { float k[kKeys], v[kKeys]; };

// The place of one key, or of the nearest trusted one, so that the address is always readable.
// plan_prefill.cu has checked the pages of trusted keys.
struct KeyRow {
  u32 page = 0, offset = 0;

  RTC_FN KeyRow(const PagedCache& cache, const Work& work, int key) {
    if (work.trusted.is_empty()) return;
    const int slot = work.task.first_slot + clamp(key, work.trusted.begin, work.trusted.end - 1);
    const Place place = place_in_row(cache.table, work.task.cache_row, slot);
    page = place.page, offset = place.offset;
  }

  RTC_FN const char* in(const Tensor& t, const Work& work) const { return at(t, page, offset, work.kv_head); }

  // Lane r has the place of row first + r of the tile that starts at `key`.
  template <class Fill, class Tile>
  RTC_FN void start(Fill& fill, Tile& tile, const Tensor& from, const Work& work, int key, int first) const {
    fill.start(tile, first, in(from, work), work.trusted.counted_from(key + first));
  }

  // The same for per-token scales, in `count` lanes. The caller commits and waits.
  template <class Scales>
  RTC_FN void copy_scales(Scales& scales, const PagedCache& cache, const Work& work, int key, int first,
                          int count) const {
    const auto copy = [&](float* to, const Tensor& from) {
      if (!from.data || lane() >= count) return;
      AsyncCopy<4> copy;
      const int row = first + lane();
      copy.start(to + row, in(from, work), work.trusted.contains(key + row));
      copy.release();
    };
    copy(scales.k, cache.k_token_scale);
    copy(scales.v, cache.v_token_scale);
  }
};

}  // namespace rtc
