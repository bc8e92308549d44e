// FlashMLA's schedule, for callers that keep or inspect one. No kernel of ours reads it.
// One warp sums the costs. Its first lane then fills the parts in turn, since each starts where the last one ended.
#include "generated/spec.cuh"
#include "tile/tensor.cuh"

namespace rtc {

RTC_FN int tiles_of(const MlaMetadataParams& p, int sequence) {
  const i64 length = p.seq_lens.data ? load_integer(p.seq_lens, sequence) : p.topk;
  return ceil_div(int(clamp<i64>(length, 1, p.max_length)), p.tile_keys);
}

RTC_KERNEL(mla_metadata, MlaMetadataParams, kWarps) {
  follow_previous_kernel();
  if (warp_in_block() > 0) return;

  i64 cost = 0;
  for (int sequence = lane(); sequence < p.sequences; sequence += kLanes) cost += tiles_of(p, sequence) + p.piece_cost;
  cost = shuffle(warp_prefix_sum(cost), kLanes - 1);
  if (lane() > 0) return;

  const i64 quota = ceil_div<i64>(cost, p.parts);  // of a part, beyond the cost of its first piece
  int sequence = 0, tile = 0, piece = 0, pieces = 0;
  write(p.num_splits, 0);
  for (int part = 0; part < p.parts; ++part) {
    const int first_sequence = sequence, first_tile = tile, first_piece = piece;
    for (i64 room = quota; room > 0 && sequence < p.sequences; room -= p.piece_cost) {
      const int tiles = tiles_of(p, sequence), taken = int(min<i64>(tiles - tile, room));
      room -= taken, tile += taken, ++piece, ++pieces;
      if (tile < tiles) break;
      ++sequence, tile = piece = 0;
      write(p.num_splits + i64(sequence) * sizeof(int), pieces);
    }
    Vector<int, 4>* const row = reinterpret_cast<Vector<int, 4>*>(p.shares) + 2 * part;
    row[0] = {{first_sequence, first_tile, sequence, tile}};
    row[1] = {{first_piece, 0, 0, 0}};
  }
}

}  // namespace rtc
