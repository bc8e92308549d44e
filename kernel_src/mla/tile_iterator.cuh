// All that an MLA block reads, as one stream of tiles: for each piece kQuerySteps tiles of queries, and then its
// keys. The stream runs ahead of the products, from one piece into the next.
//
// The loading threads copy a band of rows at a time, kRowLanes of them to a row. Those would all work out the same
// address, which is slow beside running products. So each finds that row of another band: a batch of bands at once.
#pragma once
#include "mla/key_cursor.cuh"
#include "mla/row_copy.cuh"

namespace rtc {

constexpr int kLoaders = kBandRows * kRowLanes;
constexpr int kTileBands = kTileKeys / kBandRows;
constexpr int kQuerySteps = kRows / kBandRows;  // a tile of queries is one band
constexpr bool kReadsOnce = !kSparse && kRows == 16;  // with more rows, other blocks tend to read the same keys
constexpr bool kHasRowScales = kExtras || kGroupScales != GroupScales::none;
constexpr u32 kScaleWords = kGroupScales == GroupScales::floats ? 4 : 2;

// The stream is less than kStages tiles ahead of the products, and a piece has at least one tile of keys.
constexpr int kPiecesAhead = (kStages + kQuerySteps) / (kQuerySteps + 1);
using PieceRing = Pieces<8>;
static_assert(2 * kPiecesAhead < 7);

// What comes with a tile.
struct TileNotes {
  Quad scales[kHasRowScales ? kTileKeys : 1];  // a packed row's own, or one for each part
  u8 is_listed[kTileKeys];                     // sparse: whether the index was in range

  // A bit for each of the first 32 lanes, set if the key that it names does not count.
  RTC_FN u32 unlisted(u32 key) const { return kSparse ? ballot(!is_listed[key]) : 0; }
};

// Asks L2 for the block's first keys, one a thread.
RTC_FN void prefetch_start(const Mla& p, PieceRing& pieces) {
  constexpr u32 kPrefetchKeys = 96;  // about what memory can deliver between two kernels' streams
  Piece& piece = pieces[0];
  if (!piece.exists() || thread_index() >= kPrefetchKeys) return;
  Run run = {p};
  run.open(piece, pieces.column, piece.keys.begin);
  const Place place = run.place_of(thread_index(), run.look_up(thread_index()), piece.task);
  const auto row_of = [&](const Tensor& part) { return at(part, place.page, place.offset, pieces.column.kv_head); };
  if (!place.exists) return;
  prefetch<kLatentDim * size_of(kKvDtype)>(row_of(run.pool().latent));
  if constexpr (kRopeDim > 0) prefetch<kRopeDim * size_of(kRopeDtype)>(row_of(run.pool().rope));
}

// The whole block calls this first, and it ends with a barrier.
RTC_FN void open_pieces(const Mla& p, PieceRing& pieces) {
  guess_and_follow(
      [&](bool is_guess) {
        if (warp_in_block() == 0) pieces.open(p, kPiecesAhead, is_guess);
        sync_block();
      },
      [&] {
        prefetch_start(p, pieces);
        sync_block();
      });
}

enum class Content : u32 { nothing, queries, keys };

struct Stream {
  using QueryCopy = RowCopy<kDtype, kLatentDim, kDtype, false>;
  using KeyCopy = RowCopy<kKeepsBytes ? kDtype : kKvDtype, kLatentUnits, kRopeDtype, kReadsOnce>;

  const Mla& p;
  PieceRing& pieces;
  u32 thread;        // among the loaders
  u32 box_keys = 0;  // if the caller can copy whole tiles in boxes of this many rows

  u32 kv_head = kSparse ? 0 : pieces.column.kv_head;
  u32 number = ~0u;              // of the piece
  int query_step = kQuerySteps;  // of it
  Run run = {p};                 // from the next batch on
  Index entry;                   // of this lane's key in that batch
  FoundKey found;                // its key in this one
  u32 band = 0, bands = 0, boxed_bands = 0;  // of this one; `band` is the tile's first

  RTC_FN Piece& piece() const { return pieces[number]; }
  RTC_FN bool is_boxed() const { return band < boxed_bands; }

  // Half a warp has rows four apart, whose 8-bit halves lie in different banks.
  RTC_FN RowLane me() const {
    const u32 n = thread / kRowLanes;
    return {kRowLanes == 8 ? (n & ~5) | n % 2 * 4 | n / 4 % 2 : n, thread % kRowLanes};
  }

  RTC_FN u32 boxed_tiles_ahead() const {
    return box_keys && (run.position & box_keys - 1) == 0 ? run.size() / kTileKeys : 0;
  }

  // In a boxed tile, the lanes of a warp's n-th row find its n-th box.
  RTC_FN u32 key_in_batch() const {
    const u32 box_row = min<u32>(thread % kLanes / kRowLanes * box_keys, kTileKeys - 1);
    return me().lane * kBandRows + (me().lane < boxed_tiles_ahead() ? box_row : me().row);
  }

  RTC_FN void open_run(int key) {
    run.open(piece(), pieces.column, key);
    entry = run.look_up(key_in_batch());
  }

  RTC_FN void find_batch() {
    found = FoundKey(run.pool(), run.place_of(key_in_batch(), entry, piece().task), kv_head);
    band = 0;
    bands = min<u32>(ceil_div<u32>(run.size(), kBandRows), kRowLanes);
    boxed_bands = boxed_tiles_ahead();
    run.position += min<u32>(run.size(), kRowLanes * kBandRows);
    entry = run.look_up(key_in_batch());
  }

  RTC_FN bool has_second_list_ahead() const {
    return kSparse && number != ~0u && run.list == 0 && piece().keys.end > piece().second_list_begin();
  }

  // Moves on to the next tile.
  RTC_FN Content advance() {
    if ((band += kTileBands) < bands) return Content::keys;
    if (query_step == kQuerySteps && run.size() == 0) {
      const bool is_same_piece = has_second_list_ahead();
      if (!is_same_piece && !pieces[number + 1].exists()) return Content::nothing;
      if (!is_same_piece) ++number, query_step = -1;
      open_run(is_same_piece ? piece().second_list_begin() : piece().keys.begin);
    }
    if (query_step < kQuerySteps && ++query_step < kQuerySteps) return Content::queries;
    find_batch();
    return Content::keys;
  }

  template <class Tile>
  RTC_FN void start_queries(Tile& to, TileNotes& notes) const {
    const Task& task = piece().task;
    const int row = query_step * kBandRows + me().row;
    const bool wanted = row < piece().rows;
    const QueryRow query(p, pieces.column, wanted ? row : 0);
    const auto of = [&](const QueryPart& part) { return at(part.values, task.q_row, query.token, query.head); };
    QueryCopy::start(to, me(), 0, of(p.q[0]), of(p.q[1]), wanted);
    if (kExtras && p.scales_query_parts && me().lane < 2) {
      const QueryPart& part = p.q[me().lane];
      notes.scales[me().row][me().lane] = load_scale(part.scale, task.sequence, kv_head) *
                                          load_scale(part.token_scale, task.q_row, query.token, query.head);
    }
  }

  // Where the parts of a key lie, and this lane's word of its scales.
  struct Source {
    const char *latent, *rope, *scale;
    bool exists;
  };

  RTC_FN int finder(int in_band) const { return thread % kLanes - me().lane + band + in_band; }

  RTC_FN Source at_usual_distances(int in_band) const {
    const u64 marked = shuffle(found.latent, finder(in_band));
    const char* latent = reinterpret_cast<const char*>(marked & ~u64(1));
    const KeyPool& pool = run.pool();
    return {latent, latent + pool.rope_distance, latent + pool.scales_distance + 4 * me().lane, marked % 2 == 0};
  }

  RTC_FN void find_scattered(Source& source, int in_band) const {
    const u32 page = shuffle(found.page, finder(in_band)), offset = shuffle(found.offset, finder(in_band));
    source.rope = at(run.pool().rope, page, offset, kv_head);
    source.scale = kGroupScales != GroupScales::none
                       ? at(run.pool().group_scales, page, offset, kv_head) + 4 * me().lane
                       : at(part_scales(), piece().task.sequence, page, offset, kv_head);
  }

  RTC_FN const Tensor& part_scales() const { return p.key_part_scales[me().lane % 2]; }

  RTC_FN void start_scale(float& to, const Source& source) const {
    if (kGroupScales == GroupScales::none && !part_scales().data) {
      to = part_scales().value;
    } else {
      AsyncCopy<4> copy;
      copy.start(&to, source.scale, source.exists);
      copy.release();
    }
  }

  template <class Tile>
  RTC_FN void start_keys(Tile& to, TileNotes& notes) const {
    Source sources[kTileBands];
#pragma unroll
    for (int n = 0; n < kTileBands; ++n) sources[n] = at_usual_distances(n);
    if (run.pool().is_scattered)
#pragma unroll
      for (int n = 0; n < kTileBands; ++n) find_scattered(sources[n], n);

    const bool has_scales = kGroupScales != GroupScales::none || (kExtras && p.scales_key_parts);
#pragma unroll
    for (int n = 0; n < kTileBands; ++n) {
      const u32 row = n * kBandRows + me().row;
      if (kSparse) notes.is_listed[row] = sources[n].exists;
      if (has_scales && me().lane < kScaleWords) start_scale(notes.scales[row][me().lane], sources[n]);
      KeyCopy::start(to, me(), n, sources[n].latent, sources[n].rope, sources[n].exists);
    }
  }

  // After the wait for a tile's copies, these bring this warp's rows of it to the type of the products.
  template <class Tile>
  RTC_FN void finish_queries(Tile& landed, const TileNotes& notes) const {
    sync_warp();
    if (kExtras && p.scales_query_parts) QueryCopy::scale<1>(landed, me(), notes.scales);
  }

  template <class Tile>
  RTC_FN void finish_keys(Tile& landed, const TileNotes& notes) const {
    sync_warp();
    if constexpr (kGroupScales != GroupScales::none) {
      Quad scales[kTileBands];
#pragma unroll
      for (int n = 0; n < kTileBands; ++n) scales[n] = notes.scales[n * kBandRows + me().row];
      KeyCopy::Latent::scale<kTileBands>(landed, me(), [&](int in_band, int first, u32 more) {
        if (kGroupScales == GroupScales::floats) return scales[in_band][first / 128];
        const u32 byte = bit_cast<u32>(scales[in_band][first / 256]) >> (first + more) / 64 % 4 * 8 & 0xff;
        return byte ? power_of_two(int(byte) - 127) : 0x1p-127f;
      });
    } else {
      if (kExtras && p.scales_key_parts) return KeyCopy::scale<kTileBands>(landed, me(), notes.scales);
      KeyCopy::Latent::widen<kTileBands>(landed, me());
    }
    KeyCopy::Rope::widen<kTileBands>(landed, me());
  }
};

}  // namespace rtc
