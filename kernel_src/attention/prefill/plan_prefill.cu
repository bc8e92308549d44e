// Prepares a prefill launch. Block 0 clears the tile scheduler's counter and lists the query tiles of a ragged batch,
// those with the most keys first. The other blocks check the block table, so that one bad page makes its whole sequence
// NaN and not only the tiles that read it.
#include "attention/tile_scheduler.cuh"
#include "generated/spec.cuh"
#include "tile/pages.cuh"

namespace rtc {

constexpr int kThreads = kWarps * kLanes;
constexpr int kBuckets = 64;  // by length, two per power of two
static_assert(kBuckets * sizeof(u32) <= kSharedBytes);

// The tile run of a sequence, without its first_tile. It has no tiles if the decode kernel takes the sequence.
RTC_FN TileRun tile_run_of(const PlanPrefillParams& p, int sequence) {
  const QueryRange queries = QueryRange::of(p.batch, sequence);
  if (queries.q_tokens == 0 || (queries.q_tokens <= p.short_tokens && sequence < p.batch.sequences)) return {};
  const SeqSlice slice = queries.slice(p.batch, sequence, {0, queries.q_tokens});
  return {sequence, 0, ceil_div<u32>(queries.q_tokens, p.tiling.tile_tokens), u32(slice.keys.size())};
}

RTC_FN int bucket_of(const TileRun& run) {
  return kBuckets - 1 - ((bit_cast<u32>(run.keys + 1.0f) >> 22) - 2 * 127);
}

// A counting sort. The order within a bucket is not deterministic, but no result depends on it.
RTC_FN void list_tiles(const PlanPrefillParams& p, PlanHeader& header) {
  u32* next_tile = reinterpret_cast<u32*>(shared_memory());
  Range sequences = {0, p.batch.sequences + (p.batch.packing == Packing::batched ? 0 : QueryRange::all_rows)};
  if (sequences_overlap(p.batch)) sequences = {sequences.end, sequences.end + 1};
  if (thread_index() < kBuckets) next_tile[thread_index()] = 0;
  sync_block();
  for (int sequence = sequences.begin + thread_index(); sequence < sequences.end; sequence += kThreads) {
    const TileRun run = tile_run_of(p, sequence);
    if (run.tiles) atomic_add(next_tile + bucket_of(run), run.tiles);
  }
  sync_block();
  if (warp_in_block() == 0) {
    i64 before = 0;
    for (int first = 0; first < kBuckets; first += kLanes) {
      const u32 tiles = next_tile[first + lane()];
      const i64 through = before + warp_prefix_sum<i64>(tiles);
      next_tile[first + lane()] = through - tiles;
      before = shuffle(through, kLanes - 1);
    }
    if (lane() == 0) header.tiles = before;
  }
  sync_block();
  for (int sequence = sequences.begin + thread_index(); sequence < sequences.end; sequence += kThreads) {
    TileRun run = tile_run_of(p, sequence);
    if (run.tiles) run.first_tile = atomic_add(next_tile + bucket_of(run), run.tiles);
    for (u32 tile = run.first_tile; tile < run.first_tile + run.tiles; ++tile)
      write(p.tiling.tile_runs + u64(tile) * sizeof(TileRun), run);
  }
}

RTC_FN void check_pages(const PlanPrefillParams& p, int sequence) {
  const QueryRange queries = QueryRange::of(p.batch, sequence);
  if (queries.q_tokens <= p.short_tokens) return;
  const SeqSlice slice = queries.slice(p.batch, sequence, {0, queries.q_tokens});
  bool is_bad = false;
  if (!slice.keys.is_empty()) {
    const Tensor& entries = p.table.entries;
    const u32 first = u32(slice.first_slot + slice.keys.begin) / p.table.block_size;
    const u32 last = u32(slice.first_slot + slice.keys.end - 1) / p.table.block_size;
#pragma unroll 4
    for (u32 entry = first + thread_index(); entry <= last; entry += kThreads)
      is_bad |= !load_page(entries, at(entries, slice.cache_row), entry).is_below(p.table.pages);
  }
  if (thread_index() == 0) p.tiling.faults[sequence] = false;
  sync_block();
  if (is_bad) p.tiling.faults[sequence] = true;
}

RTC_KERNEL(plan_prefill, PlanPrefillParams, kWarps) {
  pdl_wait_and_launch_dependents();
  if (block_index() == 0) {
    PlanHeader& header = *reinterpret_cast<PlanHeader*>(p.tiling.header);
    if (thread_index() == 0) header.work_counter = 0;
    if (p.tiling.tile_runs) list_tiles(p, header);
  } else {
    for (int sequence = block_index() - 1; sequence < p.batch.sequences; sequence += p.checkers)
      check_pages(p, sequence);
  }
}

}  // namespace rtc
