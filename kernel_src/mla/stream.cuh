// All that an MLA block reads, as one stream of tiles: for each piece kQuerySteps tiles of queries, and then its
// keys. The stream runs ahead of the products, from one piece into the next. kLoaders threads follow it together.
#pragma once
#include "mla/pieces.cuh"
#include "mla/row_copy.cuh"

namespace rtc {

constexpr int kPassRows = kLoaders / kRowLanes;  // that the loading threads copy at once
constexpr int kQuerySteps = kRows / kPassRows;
constexpr bool kHasRowScales = kExtras || kGroupScales != GroupScales::none;

// The stream is at most kStages + 1 tiles ahead of the products, and a piece has at least one tile of keys.
constexpr int kPiecesAhead = (kStages + 1 + kQuerySteps) / (kQuerySteps + 1);
using PieceRing = Pieces<8>;
static_assert(2 * kPiecesAhead < 8);

// What comes with a tile.
struct TileNotes {
  Quad scales[kHasRowScales ? kTileKeys : 1];  // a packed row's own, or one for each part
  u8 is_listed[kTileKeys];                     // sparse: whether the index was in range

  // A bit for each key that counts. All lanes of a warp call it.
  RTC_FN u64 listed_keys(u32 me = lane()) const {
    u64 bits = 0;
#pragma unroll
    for (int first = 0; first < kTileKeys; first += kLanes)
      bits |= ballot(first + me < kTileKeys && is_listed[(first + me) % kTileKeys]) << first;
    return bits;
  }
};

// An entry of a block table or of a list. Its words stay apart until it is used: joining them would wait for the load.
struct Entry {
  u32 low = ~0u, high = 0;

  static RTC_FN Entry at(const char* row, const Tensor& of, u32 index, int axis = 1) {
    const char* address = row + index * of.stride[axis];
    return {read<u32>(address), of.dtype == Dtype::int64 ? read<u32>(address + 4) : 0};
  }

  RTC_FN bool is_below(u32 limit) const { return (high == 0) & (low < limit); }
};

enum class Content : u32 { nothing, queries, keys };

struct Stream {
  using QueryCopy = RowCopy<kDtype, kDtype, false>;
  using KeyCopy = RowCopy<kKvDtype, kRopeDtype, !kSparse>;

  const Mla& p;
  PieceRing& pieces;
  u32 thread;  // among the loaders
  u32 kv_head = kSparse ? 0 : pieces.column.kv_head;
  u32 number = 0;                 // of the piece
  int query_steps = kQuerySteps;  // still to come before its keys

  // Keys come from a run of a block table's row, or of a list.
  const char* run = nullptr;
  u32 position = 0, end = 0;  // along it, in slots or in entries of the list
  u32 list = 0;
  Entry entry;                // of this lane's first key in the next tile

  RTC_FN Piece& piece() const { return pieces[number]; }
  RTC_FN const KeyPool& pool() const { return p.pools[kSparse ? list : 0]; }

  // Half a warp has rows four apart, whose 8-bit halves lie in different banks.
  RTC_FN RowLane first_row() const {
    const u32 n = thread / kRowLanes;
    return {kRowLanes == 8 ? (n & ~5) | n % 2 * 4 | n / 4 % 2 : n, thread % kRowLanes};
  }

  // Calls visit(RowLane) for this lane's rows of a tile of keys.
  template <class Visit>
  RTC_FN void for_each_row(Visit visit) const {
    RowLane me = first_row();
#pragma unroll 1
    do visit(me); while (kPassRows < kTileKeys && (me.row += kPassRows) < kTileKeys);
  }

  RTC_FN void open_run(int key) {
    const Piece& now = piece();
    if constexpr (kSparse) {
      list = key >= now.second_list_begin();
      run = at(pool().indices, now.task.q_row, QueryRow(p, pieces.column, 0).token);
      position = list ? key - now.second_list_begin() : key;
      end = list ? now.keys.end - now.second_list_begin() : min(now.keys.end, now.first_list);
    } else {
      run = at(p.table, now.task.cache_row);
      position = now.task.first_slot + key;
      end = now.task.first_slot + now.keys.end;
    }
  }

  RTC_FN void advance() {
    if (query_steps == 0 && (position += kTileKeys) < end) return;
    if (query_steps > 0) {
      if (--query_steps == 0) open_run(piece().keys.begin);
    } else if (kSparse && list == 0 && piece().keys.end > piece().second_list_begin()) {
      open_run(piece().second_list_begin());
    } else {
      ++number;
      query_steps = kQuerySteps;
      end = 0;
    }
  }

  RTC_FN Entry page_of(const char* table_row, u32 slot) const {
    return Entry::at(table_row, p.table, slot / p.pools[0].block_size);
  }

  // Starts to read where the key in a row of the next tile lies, or else the run's last key. Lanes do not part
  // ways here or below, so that ptxas can keep the stream's state in uniform registers.
  RTC_FN Entry look_up(u32 row) const {
    if (position >= end) return {};
    const u32 along = min(position + row, end - 1);
    return kSparse ? Entry::at(run, pool().indices, along, 2) : page_of(run, along);
  }

  RTC_FN void look_up() { entry = look_up(first_row().row); }

  // A key that counts and has no page spoils its task.
  RTC_FN Place place_of(Entry entry, u32 row) const {
    const Divisor& block_size = pool().block_size;
    bool counts = position + row < end;
    u32 slot = position + row;
    if constexpr (kSparse) {
      counts &= entry.is_below(pool().index_limit);
      slot = counts ? entry.low : 0;
      entry = p.table.data ? page_of(at(p.table, piece().task.cache_row), slot) : Entry{slot / block_size};
    }
    const bool has_page = entry.is_below(pool().pages), exists = counts & has_page;
    if (counts & !has_page) piece().task.faulty = true;
    return {exists ? entry.low : 0, slot - slot / block_size * block_size.value, exists};
  }

  template <class Tile>
  RTC_FN void start_queries(Tile& tile, TileNotes& notes) const {
    const Task& task = piece().task;
    const RowLane me = first_row();
    const int row = (kQuerySteps - query_steps) * kPassRows + me.row;
    const bool wanted = row < piece().rows;
    const QueryRow query(p, pieces.column, wanted ? row : 0);
    const auto of = [&](const QueryPart& part) { return at(part.values, task.q_row, query.token, query.head); };
    QueryCopy::start(tile, me, of(p.q[0]), of(p.q[1]), wanted);
    if (kExtras && p.scales_query_parts && me.lane < 2) {
      const QueryPart& part = p.q[me.lane];
      notes.scales[me.row][me.lane] = load_scale(part.scale, task.sequence, kv_head) *
                                      load_scale(part.token_scale, task.q_row, query.token, query.head);
    }
  }

  template <class Tile>
  RTC_FN void start_key(Tile& tile, TileNotes& notes, RowLane me) const {
    const Place place = place_of(kPassRows == kTileKeys || me.row < kPassRows ? entry : look_up(me.row), me.row);
    const auto in = [&](const Tensor& t) { return at(t, place.page, place.offset, kv_head); };
    const auto copy_scale = [&](const char* from) {
      AsyncCopy<4> copy;
      copy.start(&notes.scales[me.row][me.lane], from, place.exists);
      copy.release();
    };
    if (kSparse) notes.is_listed[me.row] = place.exists;
    if (kGroupScales != GroupScales::none) {
      if (me.lane < (kGroupScales == GroupScales::floats ? 4 : 2)) copy_scale(in(pool().group_scales) + 4 * me.lane);
    } else if (kExtras && p.scales_key_parts && me.lane < 2) {
      const Tensor& scales = p.key_part_scales[me.lane];
      if (scales.data) copy_scale(at(scales, piece().task.sequence, place.page, place.offset, kv_head));
      else notes.scales[me.row][me.lane] = scales.value;
    }
    KeyCopy::start(tile, me, in(pool().latent), in(pool().rope), place.exists);
  }

  // Starts the copies of the next tile, if there is one, and commits a group of them in any case.
  template <class Tile>
  RTC_FN Content start(Tile& tile, TileNotes& notes) {
    Content started = Content::nothing;
    if (query_steps == 0) {
      for_each_row([&](RowLane me) { start_key(tile, notes, me); });
      started = Content::keys;
    } else if (piece().exists()) {
      start_queries(tile, notes);
      started = Content::queries;
    }
    commit_copies();
    return started;
  }

  // After the wait for a tile's copies, brings this warp's rows of it to kDtype.
  template <class Tile>
  RTC_FN void finish(Content content, Tile& tile, const TileNotes& notes) const {
    sync_warp();
    if (content == Content::keys) for_each_row([&](RowLane me) { finish_key(tile, notes, me); });
    else if (kExtras && p.scales_query_parts) QueryCopy::scale(tile, first_row(), notes.scales[first_row().row]);
  }

  template <class Tile>
  RTC_FN void finish_key(Tile& tile, const TileNotes& notes, RowLane me) const {
    if constexpr (kGroupScales == GroupScales::floats) {
      const Quad scales = notes.scales[me.row];
      KeyCopy::Latent::scale(tile, me, [&](u32 channel) { return scales[channel / 128]; });
    } else if constexpr (kGroupScales == GroupScales::exponents) {
      KeyCopy::Latent::scale(tile, me, [&](u32 channel) {
        const u32 byte = reinterpret_cast<const u8*>(&notes.scales[me.row])[channel / 64];
        return byte ? power_of_two(int(byte) - 127) : 0x1p-127f;
      });
    } else {
      if (kExtras && p.scales_key_parts) return KeyCopy::scale(tile, me, notes.scales[me.row]);
      KeyCopy::Latent::widen(tile, me);
    }
    KeyCopy::Rope::widen(tile, me);
  }
};

}  // namespace rtc
