// Sparse attention: decode (attention/decode/paged_decode.cu) in which every token is a slice, whose keys are those
// that it lists. Its roles, memory and synchronisation are decode's.
//
// To the scheduler, `common.batch` shows one sequence per token, as long as a list. `lists.batch` is the real batch.
#include "attention/decode/head_attention.cuh"
#include "attention/split_kv.cuh"
#include "sparse/list_cursor.cuh"

namespace rtc {

using Cursor = ListCursor<kTileKeys>;

struct ListedTile {
  ListedRows rows;

  static RTC_FN ListedTile of(const Cursor& cursor, int first_key) { return {cursor.rows_of(first_key)}; }
  RTC_FN bool is_empty() const { return rows.count == 0; }

  // `Scores` gives row r the position first_key + r - lag, as for a tree's nodes. This lag makes that the listed one.
  RTC_FN Scores scores(Mma::C (&s)[kKeyBlocks], const Attention& attention, int m) const {
    const int first_key = attention.slice.position, lag = first_key + lane() - rows.position;
    return {s, attention.p.batch, attention.p.scoring, attention.slice, attention.queries[m], first_key, lag};
  }

  RTC_FN void mask(const Scores& scores, const Attention&) const {
    if (rows.count < kTileKeys) scores.update([&](float x, int, int row) { return row < rows.count ? x : -kInf; });
  }
};

RTC_KERNEL(sparse_decode, SparseDecodeParams, kWarps) {
  const DecodeParams& common = p.common;
  const SplitKWarps split_k = {common.split_k_warps};
  const u32 split_k_id = warp_in_grid<kWarps>() / split_k.size;
  const int partition_id = split_k_id / common.head_tiles, head_tile_id = split_k_id % common.head_tiles;
  const HeadTile head_tile(common, head_tile_id);
  if (partition_id >= common.schedule.num_partitions) return;

  pdl_wait_and_launch_dependents();
  const Partition partition = find_partition(common.batch, common.schedule, kTileKeys, partition_id);
  const bool records_splits = head_tile_id == 0 && split_k.rank == 0 && lane() == 0;
  if (records_splits) record_open_slice(common.partials, partition, partition_id);

  SeqSlice whole_list = {};
  whole_list.keys.end = common.batch.max_slots;
#pragma unroll 1
  for (int index = partition.from.slice; partition.has(index); ++index) {
    const SeqSlice token = describe_token(p.lists.batch, index);
    if (records_splits) record_split_range(common.partials, partition, partition_id, index, token);
    const Range keys = split_k.own_keys(partition.keys(index, whole_list, kTileKeys));
    attend_to_keys<ListedTile>(common, p.lists.batch, token, head_tile, keys, split_k.memory, [&](Range keys) {
      return Cursor(p.lists, common.cache.table, token, head_tile.kv_head, keys);
    });
    store_split(common, token, head_tile, split_k, partition.slot(common.schedule.num_partitions, partition_id, index));
  }
}

}  // namespace rtc
