// Writes FlashMLA's tile scheduler metadata, for callers that keep or inspect it. No kernel of ours reads it. One warp
// sums the costs. Its first lane then fills the partitions in order, since each starts where the last one ended.
#include "generated/compat/flash_mla/metadata.cuh"
#include "generated/spec.cuh"
#include "tile/tensor.cuh"

namespace rtc {

RTC_FN int tiles_of(const MlaMetadataParams& p, int sequence) {
  const i64 length = p.seq_lens.data ? load_integer(p.seq_lens, sequence) : p.topk;
  return ceil_div(int(clamp<i64>(length, 1, p.max_length)), p.tile_keys);
}

RTC_KERNEL(mla_metadata, MlaMetadataParams, kWarps) {
  pdl_wait_and_launch_dependents();
  if (warp_in_block() > 0) return;

  i64 cost = 0;
  for (int sequence = lane(); sequence < p.sequences; sequence += kLanes) cost += tiles_of(p, sequence) + p.split_cost;
  cost = shuffle(warp_prefix_sum(cost), kLanes - 1);
  if (lane() > 0) return;

  const i64 quota = ceil_div<i64>(cost, p.num_partitions);  // per partition, beyond the fixed cost of its first split
  int sequence = 0, tile = 0, split = 0, splits = 0;
  write(p.num_splits, 0);
  for (int partition_id = 0; partition_id < p.num_partitions; ++partition_id) {
    const int first_sequence = sequence, first_tile = tile, first_split = split;
    for (i64 budget = quota; budget > 0 && sequence < p.sequences; budget -= p.split_cost) {
      const int tiles = tiles_of(p, sequence), taken = int(min<i64>(tiles - tile, budget));
      budget -= taken, tile += taken, ++split, ++splits;
      if (tile < tiles) break;
      ++sequence, tile = split = 0;
      write(p.num_splits + i64(sequence) * sizeof(int), splits);
    }
    Vector<int, 4>* const row = reinterpret_cast<Vector<int, 4>*>(p.partitions) + 2 * partition_id;
    row[0] = {{first_sequence, first_tile, sequence, tile}};
    row[1] = {{first_split, 0, 0, 0}};
  }
}

}  // namespace rtc
