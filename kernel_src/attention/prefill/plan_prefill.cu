// What a prefill kernel needs done before it starts. Block 0 clears the counter of items and lists the
// query tiles of a ragged batch, those with the most keys first. The other blocks check the pages,
// so that one bad page spoils the whole of its sequence and not only the tiles that read it.
#include "attention/tile_scheduler.cuh"
#include "generated/spec.cuh"
#include "tile/pages.cuh"

namespace rtc {

constexpr int kThreads = kWarps * kLanes;
constexpr int kClasses = 64;  // of length, two for each power of two
static_assert(kClasses * sizeof(u32) <= kSharedBytes);

// The stretch of a sequence, not yet placed. It has no tiles if the decode kernel takes it.
RTC_FN Stretch stretch_of(const PlanPrefillParams& p, int sequence) {
  const QueryRun queries = QueryRun::of(p.batch, sequence);
  if (queries.owned == 0 || (queries.owned <= p.short_tokens && sequence < p.batch.sequences)) return {};
  const Task task = queries.task(p.batch, sequence, {0, queries.owned});
  return {sequence, 0, ceil_div<u32>(queries.owned, p.tiling.tile_tokens), u32(task.keys.size())};
}

RTC_FN int class_of(const Stretch& stretch) {
  return kClasses - 1 - ((bit_cast<u32>(stretch.keys + 1.0f) >> 22) - 2 * 127);
}

// A counting sort. The order within a class is left to chance, which no result depends on.
RTC_FN void list_tiles(const PlanPrefillParams& p, PlanHeader& header) {
  u32* next_tile = reinterpret_cast<u32*>(shared_memory());
  Range runs = {0, p.batch.sequences + (p.batch.packing == Packing::batched ? 0 : QueryRun::all_rows)};
  if (sequences_overlap(p.batch)) runs = {runs.end, runs.end + 1};
  if (thread_index() < kClasses) next_tile[thread_index()] = 0;
  sync_block();
  for (int sequence = runs.begin + thread_index(); sequence < runs.end; sequence += kThreads) {
    const Stretch stretch = stretch_of(p, sequence);
    if (stretch.tiles) atomic_add(next_tile + class_of(stretch), stretch.tiles);
  }
  sync_block();
  if (warp_in_block() == 0) {
    i64 before = 0;
    for (int first = 0; first < kClasses; first += kLanes) {
      const u32 tiles = next_tile[first + lane()];
      const i64 through = before + warp_prefix_sum(tiles);
      next_tile[first + lane()] = through - tiles;
      before = shuffle(through, kLanes - 1);
    }
    if (lane() == 0) header.tiles = before;
  }
  sync_block();
  for (int sequence = runs.begin + thread_index(); sequence < runs.end; sequence += kThreads) {
    Stretch stretch = stretch_of(p, sequence);
    if (stretch.tiles) stretch.first_tile = atomic_add(next_tile + class_of(stretch), stretch.tiles);
    for (u32 tile = stretch.first_tile; tile < stretch.first_tile + stretch.tiles; ++tile)
      write(p.tiling.stretches + u64(tile) * sizeof(Stretch), stretch);
  }
}

RTC_FN void check_pages(const PlanPrefillParams& p, int sequence) {
  const QueryRun queries = QueryRun::of(p.batch, sequence);
  if (queries.owned <= p.short_tokens) return;
  const Task task = queries.task(p.batch, sequence, {0, queries.owned});
  bool is_bad = false;
  if (!task.keys.is_empty()) {
    const Tensor& entries = p.table.entries;
    const u32 first = u32(task.first_slot + task.keys.begin) / p.table.block_size;
    const u32 last = u32(task.first_slot + task.keys.end - 1) / p.table.block_size;
#pragma unroll 4
    for (u32 entry = first + thread_index(); entry <= last; entry += kThreads)
      is_bad |= !load_page(entries, at(entries, task.cache_row), entry).is_below(p.table.pages);
  }
  if (thread_index() == 0) p.tiling.faults[sequence] = false;
  sync_block();
  if (is_bad) p.tiling.faults[sequence] = true;
}

RTC_KERNEL(plan_prefill, PlanPrefillParams, kWarps) {
  follow_previous_kernel();
  if (block_index() == 0) {
    PlanHeader& header = *reinterpret_cast<PlanHeader*>(p.tiling.header);
    if (thread_index() == 0) header.items_taken = 0;
    if (p.tiling.stretches) list_tiles(p, header);
  } else {
    for (int sequence = block_index() - 1; sequence < p.batch.sequences; sequence += p.checkers)
      check_pages(p, sequence);
  }
}

}  // namespace rtc
