// MLA, dense or sparse, on warp-level matrix instructions. A key's first channels are its value, so one tile
// serves both products.
//
// Roles.   A block has one column and one share (mla/pieces.cuh). Four warps have the same 16 query rows, and a
//          quarter of the channels each, of the queries and of the result. They add up their parts of the scores
//          through shared memory, and each takes the same softmax.
// Memory.  kStages tiles of the stream (mla/stream.cuh), which all threads load.
// Sync.    Two block barriers a tile: it has landed and the one before is free; the parts of its scores are there.
//
// A task that lies in one share is stored here; merge_pieces.cu finishes the others.
#include "mla/opening.cuh"
#include "mla/query_rows.cuh"

namespace rtc {

constexpr int kSlices = 4;
using Tile = SharedTile<kDtype, kTileKeys, kKeyWidth>;
constexpr int kSliceSteps = (Tile::kSteps - 1) / kSlices + 1;
constexpr int kSliceBlocks = (kValueDim - 1) / (16 * kSlices) + 1;
static_assert(kQuerySteps == 1 && kLoaders == kWarps * kLanes);

struct Shared {
  Tile tiles[kStages];
  union {
    Quad score_parts[kWarps][kKeyBlocks * WideMma::kValues / 4][kLanes];
    WideMma::Scratch scratch[kWarps];
  };
  TileNotes notes[kStages];
  PieceRing pieces;
};
static_assert(sizeof(Shared) <= kSharedBytes);

struct Warp {
  const Mla& p;
  Shared& smem;
  int warp = warp_in_block(), slice = warp % kSlices, first_row = warp / kSlices * 16;
  Stream stream = {p, smem.pieces, thread_index()};
  u32 stage = kStages - 1;  // of the tile in use

  RTC_FN void load(u32 into) {
    stream.start(stream.advance(), smem.tiles[into], smem.notes[into]);
    commit_copies();
  }

  RTC_FN const Tile& next_tile(Content content) {
    const u32 previous = stage;
    stage = stage + 1 == kStages ? 0 : stage + 1;
    if constexpr (kStages == 1) sync_block(), load(stage);
    wait_for_copies<max(kStages - 2, 0)>();
    stream.finish(content, smem.tiles[stage], smem.notes[stage]);
    sync_block();
    if constexpr (kStages > 1) load(previous);
    return smem.tiles[stage];
  }

  // Calls visit(n, byte) for this warp's steps along a key.
  template <class Visit>
  RTC_FN void for_each_step(Visit visit) const {
#pragma unroll
    for (int n = 0; n < kSliceSteps; ++n)
      if ((n + 1) * kSlices <= Tile::kSteps || n * kSlices + slice < Tile::kSteps) visit(n, 128 * n + 32 * slice);
  }

  RTC_FN void add_up_slices(Scores& s) const {
    Quad* quads = reinterpret_cast<Quad*>(s);
    constexpr int kQuads = sizeof(Scores) / sizeof(Quad);
#pragma unroll
    for (int n = 0; n < kQuads; ++n) smem.score_parts[warp][n][lane()] = quads[n];
    sync_block();
#pragma unroll
    for (int n = 0; n < kQuads; ++n) {
      const auto part = [&](int of_slice) { return smem.score_parts[warp - slice + of_slice][n][lane()]; };
      const Quad a = part(0), b = part(1), c = part(2), d = part(3);
#pragma unroll
      for (int i = 0; i < 4; ++i) quads[n][i] = (a[i] + b[i]) + (c[i] + d[i]);
    }
  }

  RTC_FN void attend(const Piece& piece) {
    const Tile& queries = next_tile(Content::queries);
    WideMma::B q[kSliceSteps];
    for_each_step([&](int n, int byte) { q[n] = WideMma::load_b(queries, first_row, byte); });
    QueryRows rows(p, smem.pieces.column, piece, first_row);
    WideMma::C sums[kSliceBlocks] = {};
    const int first_channel = slice * kSliceBlocks * 16, end = piece.keys.end;

    int key = piece.keys.begin;
#pragma unroll 1
    do {
      const Tile& keys = next_tile(Content::keys);
      alignas(16) Scores s = {};
      for_each_step([&](int n, int byte) {
#pragma unroll
        for (int b = 0; b < kKeyBlocks; ++b) WideMma::accumulate<kDtype>(s[b], WideMma::load(keys, 16 * b, byte), q[n]);
      });
      add_up_slices(s);
      WideMma::B weights[kKeyBlocks];
      rows.weigh(weights, s, key, kSparse ? smem.notes[stage].listed_keys(lane()) : 0).apply(sums);
#pragma unroll
      for (int b = 0; b < kKeyBlocks; ++b)
#pragma unroll
        for (int f = 0; f < kSliceBlocks; ++f) {
          const WideMma::A values = WideMma::load_transposed(keys, 16 * b, 2 * first_channel + 32 * f);
          WideMma::accumulate<kDtype>(sums[f], values, weights[b]);
        }
    } while ((key += kTileKeys) < end);

    sync_block();  // the scratch takes the place of the scores
    const Factors factors = rows.finish(slice == 0);
    store_rows(p, smem.pieces.column, piece, first_row, first_channel, sums, factors, smem.scratch[warp]);
  }

  RTC_FN void run() {
#pragma unroll 1
    for (int ahead = 0; ahead < kStages - 1; ++ahead) load(ahead);
#pragma unroll 1
    for (u32 n = 0; smem.pieces[n].exists(); ++n) {
      if (thread_index() == 0) smem.pieces.describe_next(p);
      attend(smem.pieces[n]);
    }
  }
};

RTC_KERNEL(mla, Mla, kWarps) {
  Shared& smem = *reinterpret_cast<Shared*>(shared_memory());
  open_share(p, smem.pieces);
  Warp{p, smem}.run();
}

}  // namespace rtc
