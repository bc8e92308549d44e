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
  RTC_FN u64 listed_keys() const {
    u64 bits = 0;
#pragma unroll
    for (int first = 0; first < kTileKeys; first += kLanes)
      bits |= ballot(first + lane() < kTileKeys && is_listed[(first + lane()) % kTileKeys]) << first;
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

  RTC_FN bool is_below(u32 limit) const { return high == 0 && low < limit; }
};

enum class Content : u32 { nothing, queries, keys };

struct Stream {
  using QueryCopy = RowCopy<kDtype, kDtype, false>;
  using KeyCopy = RowCopy<kKvDtype, kRopeDtype, !kSparse>;

  const Mla& p;
  PieceRing& pieces;
  u32 number = 0;                // of the piece
  int query_steps = kQuerySteps;  // still to come before its keys

  // Keys come from a run of a block table's row, or of a list.
  const char* run = nullptr;
  u32 position = 0, end = 0;  // along it, in slots or in entries of the list
  u32 list = 0;
  Entry entry;                // of this lane's first key in the next tile

  RTC_FN Piece& piece() const { return pieces[number]; }
  RTC_FN const KeyPool& pool() const { return p.pools[kSparse ? list : 0]; }

  static RTC_FN u32 lane_row() { return thread_index() % kLoaders / kRowLanes; }

  // Calls visit(row) for this lane's rows of a tile of keys.
  template <class Visit>
  static RTC_FN void for_each_row(Visit visit) {
    if constexpr (kTileKeys == kPassRows) return visit(lane_row());
#pragma unroll 1
    for (u32 row = lane_row(); row < kTileKeys; row += kPassRows) visit(row);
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

  // Starts to read where the key in a row of the next tile lies.
  RTC_FN Entry look_up(u32 row) const {
    if (position + row >= end) return {};
    return kSparse ? Entry::at(run, pool().indices, position + row, 2) : page_of(run, position + row);
  }

  RTC_FN void look_up() { entry = look_up(lane_row()); }

  // Of a key that counts. A page out of range spoils the task.
  RTC_FN Place place_in(Entry page, u32 slot) const {
    const Divisor& block_size = p.pools[0].block_size;
    const bool exists = page.is_below(p.pools[0].pages);
    if (!exists) piece().task.faulty = true;
    return {exists ? page.low : 0, slot - slot / block_size * block_size.value, exists};
  }

  RTC_FN Place place_of(Entry entry, u32 row) const {
    if constexpr (!kSparse) return position + row < end ? place_in(entry, position + row) : Place{};
    if (!entry.is_below(pool().index_limit)) return {};
    if (p.table.data) return place_in(page_of(at(p.table, piece().task.cache_row), entry.low), entry.low);
    const u32 page = entry.low / pool().block_size;
    return {page, entry.low - page * pool().block_size.value, true};
  }

  template <class Tile>
  RTC_FN void start_queries(Tile& tile, TileNotes& notes) const {
    const Task& task = piece().task;
    const int row = (kQuerySteps - query_steps) * kPassRows + lane_row(), kv_head = pieces.column.kv_head;
    const bool wanted = row < piece().rows;
    const QueryRow query(p, pieces.column, wanted ? row : 0);
    const auto of = [&](const QueryPart& part) { return at(part.values, task.q_row, query.token, query.head); };
    QueryCopy::start(tile, lane_row(), of(p.q[0]), of(p.q[1]), wanted);
    if constexpr (kExtras) {
      const QueryPart& part = p.q[lane() % 2];
      if (p.scales_query_parts && lane() % kRowLanes < 2)
        notes.scales[lane_row()][lane() % 2] = load_scale(part.scale, task.sequence, kv_head) *
                                               load_scale(part.token_scale, task.q_row, query.token, query.head);
    }
  }

  template <class Tile>
  RTC_FN void start_keys(Tile& tile, TileNotes& notes) const {
    for_each_row([&](u32 row) {
      const Place place = place_of(row < kPassRows ? entry : look_up(row), row);
      const int head = kSparse ? 0 : pieces.column.kv_head;
      const auto in = [&](const Tensor& t) { return at(t, place.page, place.offset, head); };
      KeyCopy::start(tile, row, in(pool().latent), in(pool().rope), place.exists);
      if (kSparse && lane() % kRowLanes == 0) notes.is_listed[row] = place.exists;

      if constexpr (kHasRowScales) {
        const u32 word = lane() % kRowLanes;
        const auto copy_word = [&](const char* from) {
          AsyncCopy<4> copy;
          copy.start(&notes.scales[row][word], from, place.exists);
          copy.release();
        };
        if constexpr (kGroupScales != GroupScales::none) {
          if (word < (kGroupScales == GroupScales::floats ? 4 : 2)) copy_word(in(pool().group_scales) + 4 * word);
        } else if (p.scales_key_parts && word < 2) {
          const Tensor& scales = p.key_part_scales[word];
          if (scales.data) copy_word(at(scales, piece().task.sequence, place.page, place.offset, head));
          else notes.scales[row][word] = scales.value;
        }
      }
    });
  }

  // Starts the copies of the next tile, if there is one, and commits a group of them in any case.
  template <class Tile>
  RTC_FN Content start(Tile& tile, TileNotes& notes) {
    const Content started = query_steps == 0 ? Content::keys : piece().exists() ? Content::queries : Content::nothing;
    if (started == Content::queries) start_queries(tile, notes);
    if (started == Content::keys) start_keys(tile, notes);
    commit_copies();
    return started;
  }

  // After the wait for a tile's copies, brings this lane's part of it to kDtype.
  template <class Tile>
  RTC_FN void finish(Content content, Tile& tile, const TileNotes& notes) const {
    if constexpr (kHasRowScales) sync_warp();
    if constexpr (kExtras)
      if (content == Content::queries && p.scales_query_parts)
        QueryCopy::scale(tile, lane_row(), notes.scales[lane_row()]);
    if (content == Content::keys) for_each_row([&](u32 row) { finish_key(tile, row, notes); });
  }

  template <class Tile>
  RTC_FN void finish_key(Tile& tile, u32 row, const TileNotes& notes) const {
    if constexpr (kGroupScales == GroupScales::floats) {
      KeyCopy::Latent::scale(tile, row, [&](u32 channel) { return notes.scales[row][channel / 128]; });
    } else if constexpr (kGroupScales == GroupScales::exponents) {
      KeyCopy::Latent::scale(tile, row, [&](u32 channel) {
        const u32 byte = reinterpret_cast<const u8*>(&notes.scales[row])[channel / 64];
        return byte ? power_of_two(int(byte) - 127) : 0x1p-127f;
      });
    } else {
      if constexpr (kExtras)
        if (p.scales_key_parts) return KeyCopy::scale(tile, row, notes.scales[row]);
      KeyCopy::Latent::widen(tile, row);
    }
    KeyCopy::Rope::widen(tile, row);
  }
};

}  // namespace rtc
