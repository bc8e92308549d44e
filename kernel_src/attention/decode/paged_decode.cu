// Decode: attention of a few query tokens per sequence, over a paged cache or contiguous keys.
//
// Roles.   Every warp works on one split-KV partition (attention/split_kv.cuh) and one head tile: a KV head and up to
//          kQueryRows (token, head) pairs that read it. Neighbouring warps have the same partition and neighbouring
//          heads, so a block reads whole pages.
//          With few sequences, that would give each one many splits. Then several warps (`SplitKWarps`) have the same
//          partition and head tile: they divide the keys, and merge their results in shared memory.
// Math.    Transposed, S^T = K Q^T and O^T = V^T P^T. Keys and channels then fill the long side of the MMA instruction,
//          and only its short side is padded with queries.
// Memory.  Each warp has kStages stages of K and V tiles. The epilogue reuses them to transpose the result into rows.
// Sync.    Each warp waits for its own copies and then for its own lanes. sync_for_locality is for speed alone. Split-K
//          warps also synchronise before and after they read one another's results.
//          In a mixed step the kernel runs beside prefill, and only its last partition waits for that one to end.
//
// A slice that lies in one partition is stored here; merge_pieces.cu finishes those that were split.
#include "attention/decode/head_attention.cuh"
#include "attention/split_kv.cuh"

namespace rtc {

using Cursor = RangeCursor<kTileKeys, kBlockSize>;

// A tile of consecutive keys.
struct RangeTile {
  int first_key;

  static RTC_FN RangeTile of(const Cursor&, int first_key) { return {first_key}; }
  RTC_FN bool is_empty() const { return false; }

  RTC_FN Scores scores(Mma::C (&s)[kKeyBlocks], const Attention& attention, int m) const {
    return {s, attention.p.batch, attention.p.scoring, attention.slice, attention.queries[m], first_key};
  }

  RTC_FN void mask(const Scores& scores, const Attention& attention) const {
    if (!attention.unmasked.covers(first_key, kTileKeys)) scores.mask_invisible(attention.slice.length);
  }
};

// Before the PDL wait, when the lengths are not known yet. The plan alone tells where a partition starts.
RTC_FN void prefetch_first_tiles(const DecodeParams& p, int partition_id, const HeadTile& head_tile) {
  const Partition partition = planned_partition(p.batch, p.schedule, partition_id);
  if (!partition.has(partition.from.slice)) return;
  SeqSlice slice = {};
  slice.cache_row = partition.from.slice;
  slice.keys.end = p.batch.max_slots;
  const Range keys = partition.keys(partition.from.slice, slice, kTileKeys);
  Reader<Cursor> reader(p.cache, head_tile.kv_head, {p.cache.table, slice, keys});
#pragma unroll 1
  for (int tiles = p.prefetched_tiles; tiles > 0; --tiles) reader.prefetch_tile();
}

RTC_KERNEL_MAXNREG(paged_decode, DecodeParams, kWarps, kRegisters) {
  const SplitKWarps split_k = {p.split_k_warps};
  const u32 split_k_id = warp_in_grid<kWarps>() / split_k.size;
  const int partition_id = split_k_id / p.head_tiles, head_tile_id = split_k_id % p.head_tiles;
  const HeadTile head_tile(p, head_tile_id);
  if (partition_id >= p.schedule.num_partitions) return;

  if (__builtin_expect(kPdl && p.prefetched_tiles, false)) prefetch_first_tiles(p, partition_id, head_tile);
  if (__builtin_expect(p.runs_beside_prefill, false)) fence_device();  // which drops stale lines of L1
  else pdl_wait();
  pdl_launch_dependents();
  Partition partition = find_partition(p.batch, p.schedule, kTileKeys, partition_id);

  bool records_splits = head_tile_id == 0 && split_k.rank == 0 && lane() == 0;
  if (records_splits) record_open_slice(p.partials, partition, partition_id);
#pragma unroll 1
  for (int leftover = -1;; records_splits = false) {
#pragma unroll 1
    for (int index = partition.from.slice; partition.has(index); ++index) {
      SeqSlice slice;
      if (__builtin_expect(!describe_usual_slice(slice, p.batch, index), false))
        slice = describe_slice<true>(p.batch, index);
      if (records_splits) record_split_range(p.partials, partition, partition_id, index, slice);
      if (slice.tokens == 0) continue;
      const Range keys = split_k.own_keys(partition.keys(index, slice, kTileKeys));
      attend_to_keys<RangeTile>(p, p.batch, slice, head_tile, keys, split_k.memory,
                                [&](Range keys) { return Cursor(p.cache.table, slice, keys); });
      store_split(p, slice, head_tile, split_k, partition.slot(p.schedule.num_partitions, partition_id, index));
    }

    // The partitions take turns at the rows that drafts leave over, and never split one.
    if (p.batch.packing != Packing::drafts) break;
    leftover = leftover < 0 ? first_leftover_row(p.batch) + partition_id : leftover + p.schedule.num_partitions;
    if (leftover >= p.batch.q_rows) return;
    partition = {{p.batch.num_slices + leftover, 0}, {p.batch.num_slices + leftover + 1, 0}};
  }
  // A kernel that waits for this one then waits for prefill too.
  if (p.runs_beside_prefill && partition_id == p.schedule.num_partitions - 1) pdl_wait();
}

}  // namespace rtc
