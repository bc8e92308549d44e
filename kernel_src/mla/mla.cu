// MLA, dense or sparse, on warp-level matrix instructions. A key's first channels are its value, so one tile
// serves both products.
//
// Roles.   A block has one column and one share (mla/splits.cuh). Four warps have the same 16 query rows, and a
//          slice of the work each: mla/mainloop_16bit.cuh, or for few rows over an 8-bit cache mla/mainloop_8bit.cuh.
// Memory.  kStages tiles of the stream (mla/tile_iterator.cuh), which all threads load.
// Sync.    Two block barriers a tile of keys: it has landed and the last is free; the slices have traded their parts.
//
// A task that lies in one share is stored here; merge_pieces.cu finishes the others.
#include "mla/mainloop_8bit.cuh"
#include "mla/mainloop_16bit.cuh"

namespace rtc {

using Slice = Choose<kKeepsBytes, ByteSlice, HalfSlice>::Type;
static_assert(kQuerySteps == 1 && kLoaders == kWarps * kLanes && sizeof(QueryTile) <= sizeof(KeyTile));

struct Shared {
  KeyTile tiles[kStages];
  Slice::Memory for_slices;
  TileNotes notes[kStages];
  PieceRing pieces;

  RTC_FN QueryTile& queries(u32 stage) { return reinterpret_cast<QueryTile&>(tiles[stage]); }
};
static_assert(sizeof(Shared) <= kSharedBytes);

struct Warp {
  const Mla& p;
  Shared& smem;
  Stream stream = {p, smem.pieces, thread_index()};
  u32 stage = kStages - 1;  // of the tile in use

  RTC_FN void load(u32 into) {
    const Content content = stream.advance();
    if (content == Content::keys) stream.start_keys(smem.tiles[into], smem.notes[into]);
    else if (content == Content::queries) stream.start_queries(smem.queries(into), smem.notes[into]);
    commit_copies();
  }

  // The first call fills all stages. A loop of its own would be more code, which a short call waits to fetch.
  template <Content kContent>
  RTC_FN void next_tile(bool is_first = false) {
    constexpr bool kLoadsEarly = kStages == 1 || kContent == Content::queries;
    const u32 previous = stage;
    stage = stage + 1 == kStages ? 0 : stage + 1;
    if constexpr (kLoadsEarly) {
      sync_block();
#pragma unroll 1
      for (u32 into = is_first ? 0 : previous; into <= previous; ++into) load(into);
    }
    wait_for_copies<kStages - (kLoadsEarly ? 1 : 2)>();
    if constexpr (kContent == Content::keys) stream.finish_keys(smem.tiles[stage], smem.notes[stage]);
    else stream.finish_queries(smem.queries(stage), smem.notes[stage]);
    sync_block();
    if constexpr (!kLoadsEarly) load(previous);
  }

  RTC_FN void attend(const Piece& piece, bool is_first) {
    Slice slice(p, smem.pieces.column, piece, smem.for_slices);
    next_tile<Content::queries>(is_first);
    slice.take_queries(smem.queries(stage));
    int key = uniform(piece.keys.begin);
    const int end = uniform(piece.keys.end);
#pragma unroll 1
    do {
      next_tile<Content::keys>();
      slice.attend(smem.tiles[stage], smem.notes[stage], key);
    } while ((key += kTileKeys) < end);
    slice.finish();
  }

  RTC_FN void run() {
#pragma unroll 1
    for (u32 n = 0; uniform(smem.pieces[n].exists()); ++n) {
      if (thread_index() == 0) smem.pieces.describe_next(p);
      attend(smem.pieces[n], n == 0);
    }
  }
};

RTC_KERNEL(mla, Mla, kWarps) {
  Shared& smem = *reinterpret_cast<Shared*>(shared_memory());
  open_pieces(p, smem.pieces);
  Warp{p, smem}.run();
}

}  // namespace rtc
