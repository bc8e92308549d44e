// prefill_hopper.cu with a quantised cache and a 16-bit q. The products are in fp16.
//
// Widening a tile takes one warp longer than the consumers need for it, and a stage is free for only that long. So all
// four warps widen every tile, each a band of its rows, and they load the stored bytes into staging buffers before the
// stage is free. A lane widens what it copied itself, so the warps never wait for each other.
//
// The consumers free the stages of K tile n + 1 and of V tile n - 1 together, so V is widened one tile behind K.
#pragma once
#include "attention/prefill/prefill_hopper_producer.cuh"

namespace rtc {

// A consumer warp converts its 16 rows of bf16 queries in place, and gets the factor that undoes their scaling. Rows
// that hold no query may hold anything, and do not count.
RTC_FN float queries_to_fp16(QTile& tile, const Tiling& tiling, const WorkTile& work, int warp) {
  constexpr int kLaneChunks = QTile::kSteps;  // two lanes share a row
  const u32 lane_id = unhoisted_lane(), row = 16 * warp + lane_id % 16;
  const auto chunk = [&](int n) { return tile.at(row, 32 * n + lane_id / 16 * 16); };
  const auto low = [](u32 pair) { return half_to_float<Dtype::bf16>(pair); };
  const auto high = [](u32 pair) { return half_to_float<Dtype::bf16>(pair >> 16); };
  float amax = 0;
#pragma unroll 4
  for (int n = 0; n < kLaneChunks; ++n) {
    const auto pairs = read<Vector<u32, 4>>(chunk(n));
#pragma unroll
    for (int i = 0; i < 4; ++i) amax = fmaxf(amax, fmaxf(finite_abs(low(pairs[i])), finite_abs(high(pairs[i]))));
  }
  const int shift = fp16_shift(warp_max(TileRow(tiling, row).token < u32(work.slice.active_tokens) ? amax : 0));
  const float factor = power_of_two(-shift);
#pragma unroll 4
  for (int n = 0; n < kLaneChunks; ++n)
    write(chunk(n), map<u32>(read<Vector<u32, 4>>(chunk(n)), [&](u32 pair) {
      return pack<Dtype::fp16>(low(pair) * factor, high(pair) * factor);
    }));
  fence_async_proxy();
  return power_of_two(shift);
}

template <class Staged>
struct WideningProducer : Producer {
  Staged& staged;
  u32 n = 0;  // counts this block's tiles of K, up to the next to widen

  RTC_FN int first_row() const { return warp * kBandKeys; }

  template <class Band>
  RTC_FN void start_loads(typename Band::Staging& staging, CacheSide from, const WorkTile& work, int key,
                          const KeyRow& row) const {
    Band band;
    band.this_lane = unhoisted_lane();
    band.start(staging, row.in(from, work), work.valid.counted_from(key + first_row()));
    band.flush();
  }

  // Each of these waits for the older of two groups of copies. The other side's may still be in flight.
  RTC_FN void widen_keys(const WorkTile& work, int key, int next_key) const {
    KBand band;
    band.this_lane = unhoisted_lane();
    wait_for_copies<1>();
    smem.k_pipeline.producer_acquire(n);
    band.widen(staged.k, smem.k(n), first_row());
    if constexpr (kHasRunTimeMods)
      if (lane() < kBandKeys) {
        smem.scales[n % kStages].k[first_row() + lane()] = staged.scales.k[lane()];
        smem.scales[n % kStages].v[first_row() + lane()] = staged.scales.v[lane()];
      }
    if constexpr (kMasked)
      if (warp == 0) load_mask(smem.masks[n % kStages], work, key, next_key);
    smem.k_pipeline.producer_commit(n);
  }

  template <class Tile>
  RTC_FN void widen_values(u32 tile_number, Tile (&stages)[kValueStages]) const {
    VBand band;
    band.this_lane = unhoisted_lane();
    wait_for_copies<1>();
    smem.v_pipeline.producer_acquire(tile_number);
    band.widen(staged.v, stages[tile_number % kValueStages], first_row());
    smem.v_pipeline.producer_commit(tile_number);
  }

  // What locating a row needs of a work tile. Each load from shared memory would stall the loop for a long time.
  static RTC_FN WorkTile in_registers(const WorkTile& shared) {
    const auto range = [](Range r) { return Range{int(uniform(r.begin)), int(uniform(r.end))}; };
    WorkTile work = {range(shared.keys), {}, range(shared.valid)};
    work.kv_head = uniform(shared.kv_head);
    work.slice.cache_row = uniform(shared.slice.cache_row);
    work.slice.first_slot = uniform(shared.slice.first_slot);
    return work;
  }

  // An iteration widens K of the tile at `key` and V of the one before, and starts to load K of the next tile and V of
  // this one. An extra iteration before the first tile only loads, and one after the last only widens its V.
  RTC_FN void load_work_tile(const WorkTile& whole) {
    const WorkTile work = in_registers(whole);
    const PagedKv& cache = p.common.cache;
    TileWalk<kTileKeys, kMasked> walk;
    KeyRow row;
#pragma unroll 1
    for (int key = work.keys.begin - 1;;) {
      const bool has_tile = work.keys.contains(key);
      const int next = has_tile ? walk.after(key, p.common, whole) : key + 1;
      const KeyRow next_row(cache, work, next + first_row() + lane());

      if (has_tile) widen_keys(whole, key, next);
      if (next < work.keys.end) {
        start_loads<KBand>(staged.k, keys_of(cache), work, next, next_row);
        if constexpr (kHasRunTimeMods)
          next_row.copy_scales(staged.scales, cache, work, next + first_row(), 0, kBandKeys);
      }
      commit_copies();

      if (key > work.keys.begin) widen_values(n - 1, smem.v);
      if (key >= work.keys.end) return;
      if (has_tile) start_loads<VBand>(staged.v, values_of(cache), work, key, row), ++n;
      commit_copies();
      key = next, row = next_row;
    }
  }

  RTC_FN void run() {
#pragma unroll 1
    for (u32 work_index = 0;; ++work_index) {
      if (warp == 1) schedule(work_index);
      const WorkTile& work = smem.receive_work(work_index);
      if (!work.exists()) return;
      load_work_tile(work);
      smem.work_pipeline.consumer_release(work_index);
    }
  }
};

template <class Staged>
RTC_FN void produce(Producer producer, Staged& staged) {
  if constexpr (kWidens) WideningProducer<Staged>{producer, staged}.run();
  else producer.run();
}

}  // namespace rtc
