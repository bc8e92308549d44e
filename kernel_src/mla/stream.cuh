// All that an MLA block reads, as one stream of tiles: for each piece kQuerySteps tiles of queries, and then its
// keys. The stream runs ahead of the products, from one piece into the next.
//
// The loading threads copy a band of rows at a time, kRowLanes of them to a row. Those would all work out the same
// address, which is slow beside running products. So each finds that row of another band: a batch of bands at once.
#pragma once
#include "mla/key_finder.cuh"
#include "mla/row_copy.cuh"

namespace rtc {

constexpr int kLoaders = kBandRows * kRowLanes;
constexpr int kTileBands = kTileKeys / kBandRows;
constexpr int kQuerySteps = kRows / kBandRows;  // a tile of queries is one band
constexpr bool kHasRowScales = kExtras || kGroupScales != GroupScales::none;

// The stream is less than kStages tiles ahead of the products, and a piece has at least one tile of keys.
constexpr int kPiecesAhead = (kStages + kQuerySteps) / (kQuerySteps + 1);
using PieceRing = Pieces<8>;
static_assert(2 * kPiecesAhead < 7);

using KeyBits = Choose<kTileKeys <= 32, u32, u64>::Type;

// What comes with a tile.
struct TileNotes {
  Quad scales[kHasRowScales ? kTileKeys : 1];  // a packed row's own, or one for each part
  u8 is_listed[kTileKeys];                     // sparse: whether the index was in range

  // All lanes of a warp call it.
  RTC_FN KeyBits unlisted_keys(u32 me) const {
    KeyBits bits = 0;
#pragma unroll
    for (int first = 0; kSparse && first < kTileKeys; first += kLanes)
      bits |= ballot(!is_listed[(first + me) % kTileKeys]) << first;
    return bits;
  }
};

enum class Content : u32 { nothing, queries, keys };

struct Stream {
  using QueryCopy = RowCopy<kDtype, kLatentDim, kDtype, false>;
  using KeyCopy = RowCopy<kKeepsBytes ? kDtype : kKvDtype, kLatentUnits, kRopeDtype, !kSparse>;

  const Mla& p;
  PieceRing& pieces;
  u32 thread;        // among the loaders
  u32 box_keys = 0;  // if the caller can copy whole tiles in boxes of this many rows

  u32 kv_head = kSparse ? 0 : pieces.column.kv_head;
  u32 number = ~0u;              // of the piece
  int query_step = kQuerySteps;  // of it
  Run run = {p};                 // from the next batch on
  Entry entry;                   // of this lane's key in that batch
  FoundKey found;                // its key in this one
  u32 band = 0, bands = 0, boxed_bands = 0;  // of this one; `band` is the tile's first

  RTC_FN Piece& piece() const { return pieces[number]; }
  RTC_FN bool is_boxed() const { return band < boxed_bands; }

  // Half a warp has rows four apart, whose 8-bit halves lie in different banks.
  RTC_FN RowLane me(int in_band = 0) const {
    const u32 n = thread / kRowLanes;
    return {in_band * kBandRows + (kRowLanes == 8 ? (n & ~5) | n % 2 * 4 | n / 4 % 2 : n), thread % kRowLanes};
  }

  RTC_FN u32 whole_tiles() const { return box_keys && (run.position & box_keys - 1) == 0 ? run.size() / kTileKeys : 0; }

  // In a boxed tile, the lanes of a warp's n-th row find its n-th box.
  RTC_FN u32 key_in_batch() const {
    const u32 box_row = min<u32>(thread % kLanes / kRowLanes * box_keys, kTileKeys - 1);
    return me().lane * kBandRows + (me().lane < whole_tiles() ? box_row : me().row);
  }

  RTC_FN void open_run(int key) {
    run.open(piece(), pieces.column, key);
    entry = run.look_up(key_in_batch());
  }

  RTC_FN void find_batch() {
    found = FoundKey(run.pool(), run.place_of(key_in_batch(), entry, piece().task), kv_head);
    band = 0;
    bands = min<u32>(ceil_div<u32>(run.size(), kBandRows), kRowLanes);
    boxed_bands = whole_tiles();
    run.position += min<u32>(run.size(), kRowLanes * kBandRows);
    entry = run.look_up(key_in_batch());
  }

  // Moves on to the next tile.
  RTC_FN Content advance() {
    if ((band += kTileBands) < bands) return Content::keys;
    if (query_step == kQuerySteps && run.size() == 0) {
      const bool has_second_list = kSparse && number != ~0u && run.list == 0 && piece().keys.end > piece().second_list_begin();
      if (!has_second_list && !pieces[number + 1].exists()) return Content::nothing;
      if (!has_second_list) ++number, query_step = -1;
      open_run(has_second_list ? piece().second_list_begin() : piece().keys.begin);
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
    QueryCopy::start(to, me(), of(p.q[0]), of(p.q[1]), wanted);
    if (kExtras && p.scales_query_parts && me().lane < 2) {
      const QueryPart& part = p.q[me().lane];
      notes.scales[me().row][me().lane] = load_scale(part.scale, task.sequence, kv_head) *
                                          load_scale(part.token_scale, task.q_row, query.token, query.head);
    }
  }

  template <class Tile>
  RTC_FN void start_key(Tile& to, TileNotes& notes, RowLane me, int finder) const {
    const KeyPool& pool = run.pool();
    const u64 marked = shuffle(found.latent, finder);
    const bool exists = marked % 2 == 0;
    const char* latent = reinterpret_cast<const char*>(marked & ~u64(1));
    const char *rope = latent + pool.rope_distance, *scale = latent + pool.scales_distance + 4 * me.lane;

    bool copies_scale = me.lane < (kGroupScales == GroupScales::floats ? 4 : 2) && kGroupScales != GroupScales::none;
    if (pool.is_scattered) {
      const u32 page = shuffle(found.page, finder), offset = shuffle(found.offset, finder);
      rope = at(pool.rope, page, offset, kv_head);
      scale = at(pool.group_scales, page, offset, kv_head) + 4 * me.lane;
      if (kExtras && p.scales_key_parts && me.lane < 2) {
        const Tensor& scales = p.key_part_scales[me.lane];
        scale = at(scales, piece().task.sequence, page, offset, kv_head);
        copies_scale = scales.data;
        if (!scales.data) notes.scales[me.row][me.lane] = scales.value;
      }
    }
    if (kSparse) notes.is_listed[me.row] = exists;
    if (kHasRowScales && copies_scale) {
      AsyncCopy<4> copy;
      copy.start(&notes.scales[me.row][me.lane], scale, exists);
      copy.release();
    }
    KeyCopy::start(to, me, latent, rope, exists);
  }

  template <class Tile>
  RTC_FN void start_keys(Tile& to, TileNotes& notes) const {
#pragma unroll
    for (int n = 0; n < kTileBands; ++n) start_key(to, notes, me(n), thread % kLanes - me().lane + band + n);
  }

  // After the wait for a tile's copies, these bring this warp's rows of it to the type of the products.
  template <class Tile>
  RTC_FN void finish_queries(Tile& landed, const TileNotes& notes) const {
    sync_warp();
    if (kExtras && p.scales_query_parts) QueryCopy::scale(landed, me(), notes.scales[me().row]);
  }

  template <class Tile>
  RTC_FN void finish_keys(Tile& landed, const TileNotes& notes) const {
    sync_warp();
#pragma unroll
    for (int n = 0; n < kTileBands; ++n) finish_key(landed, me(n), notes.scales[kHasRowScales ? me(n).row : 0]);
  }

  template <class Tile>
  RTC_FN void finish_key(Tile& landed, RowLane me, const Quad& scales) const {
    if constexpr (kGroupScales == GroupScales::floats) {
      KeyCopy::Latent::scale(landed, me, [all = scales](u32 first, u32) { return all[first / 128]; });
    } else if constexpr (kGroupScales == GroupScales::exponents) {
      KeyCopy::Latent::scale(landed, me, [&](u32 first, u32 beyond) {
        const u32 byte = reinterpret_cast<const u8*>(&scales)[(first + beyond) / 64];
        return byte ? power_of_two(int(byte) - 127) : 0x1p-127f;
      });
    } else {
      if (kExtras && p.scales_key_parts) return KeyCopy::scale(landed, me, scales);
      KeyCopy::Latent::widen(landed, me);
    }
    KeyCopy::Rope::widen(landed, me);
  }
};

}  // namespace rtc
