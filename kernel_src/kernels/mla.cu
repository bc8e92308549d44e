// MLA, dense or sparse, on warp-level matrix instructions. A key's first channels are its value, so one tile
// serves both products.
//
// Roles.   A block has one column and one share (mla/pieces.cuh). Four warps have the same 16 query rows, and a
//          slice of the channels each. They add up their parts of the scores through shared memory, and each
//          takes the same softmax.
// Memory.  kStages tiles of the stream (mla/stream.cuh), which all threads load.
// Sync.    Two block barriers a tile: it has landed and the one before is free; the parts of its scores are there.
//
// A task that lies in one share is stored here; merge_pieces.cu finishes the others.
#include "mla/slices.cuh"

namespace rtc {

constexpr int kScoreQuads = sizeof(Scores) / sizeof(Quad);
static_assert(kQuerySteps == 1 && kLoaders == kWarps * kLanes && sizeof(QueryTile) <= sizeof(KeyTile));

struct Shared {
  KeyTile tiles[kStages];
  union {
    Quad score_parts[kWarps][kScoreQuads][kLanes];
    WideMma::Scratch scratch[kWarps];
  };
  TileNotes notes[kStages];
  PieceRing pieces;

  RTC_FN QueryTile& queries(u32 stage) { return reinterpret_cast<QueryTile&>(tiles[stage]); }
};
static_assert(sizeof(Shared) <= kSharedBytes);

struct Warp {
  const Mla& p;
  Shared& smem;
  int warp = warp_in_block(), first_row = warp / kSlices * 16;
  Stream stream = {p, smem.pieces, thread_index()};
  u32 stage = kStages - 1;  // of the tile in use

  RTC_FN void load(u32 into) {
    const Content content = stream.advance();
    if (content == Content::keys) stream.start_keys(smem.tiles[into], smem.notes[into]);
    else if (content == Content::queries) stream.start_queries(smem.queries(into), smem.notes[into]);
    commit_copies();
  }

  template <Content kContent>
  RTC_FN void next_tile() {
    const u32 previous = stage;
    stage = stage + 1 == kStages ? 0 : stage + 1;
    if constexpr (kStages == 1) sync_block(), load(stage);
    wait_for_copies<max(kStages - 2, 0)>();
    if constexpr (kContent == Content::keys) stream.finish_keys(smem.tiles[stage], smem.notes[stage]);
    else stream.finish_queries(smem.queries(stage), smem.notes[stage]);
    sync_block();
    if constexpr (kStages > 1) load(previous);
  }

  RTC_FN void add_up_slices(Scores& s) const {
    Quad* quads = reinterpret_cast<Quad*>(s);
#pragma unroll
    for (int n = 0; n < kScoreQuads; ++n) smem.score_parts[warp][n][lane()] = quads[n];
    sync_block();
#pragma unroll
    for (int n = 0; n < kScoreQuads; ++n) {
      const auto part = [&](int slice) { return smem.score_parts[warp / kSlices * kSlices + slice][n][lane()]; };
      const Quad a = part(0), b = part(1), c = part(2), d = part(3);
#pragma unroll
      for (int i = 0; i < 4; ++i) quads[n][i] = (a[i] + b[i]) + (c[i] + d[i]);
    }
  }

  RTC_FN void attend(const Piece& piece) {
    QueryRows rows(p, smem.pieces.column, piece, first_row);
    next_tile<Content::queries>();
    Slice slice(smem.queries(stage), first_row, warp % kSlices);

    int key = uniform(piece.keys.begin);
    const int end = uniform(piece.keys.end);
#pragma unroll 1
    do {
      next_tile<Content::keys>();
      alignas(16) Scores s = {};
      slice.add_dots(s, smem.tiles[stage]);
      add_up_slices(s);
      WideMma::B weights[kKeyBlocks];
      rows.weigh(weights, s, key, smem.notes[stage].unlisted_keys(lane())).apply(slice.sums);
#pragma unroll
      for (int b = 0; b < kKeyBlocks; ++b) slice.add_values(smem.tiles[stage], 16 * b, weights[b]);
    } while ((key += kTileKeys) < end);

    sync_block();  // the scratch takes the place of the scores
    const Factors factors = rows.finish(warp % kSlices == 0);
    const Destination to(p, piece);
    slice.store(to.rows(smem.pieces.column, first_row, factors), to.out.dtype, smem.scratch[warp]);
  }

  RTC_FN void run() {
#pragma unroll 1
    for (int ahead = 0; ahead < kStages - 1; ++ahead) load(ahead);
#pragma unroll 1
    for (u32 n = 0; uniform(smem.pieces[n].exists()); ++n) {
      if (thread_index() == 0) smem.pieces.describe_next(p);
      attend(smem.pieces[n]);
    }
  }
};

RTC_KERNEL(mla, Mla, kResident * kWarps) {
  Shared& smem = *reinterpret_cast<Shared*>(shared_memory());
  follow_previous_kernel();
  if (warp_in_block() == 0) smem.pieces.open(p, kPiecesAhead);
  sync_block();
  Warp{p, smem}.run();
}

}  // namespace rtc
