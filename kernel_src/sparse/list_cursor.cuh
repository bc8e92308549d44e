// Finds the pages of the keys that one token lists, a tile at a time, for a `KvReader`.
//
// A list's keys are numbered entry by entry, each entry's block in order. A tile takes kKeys of those numbers, and its
// visible keys move to its first rows. So whatever is hidden is never read, and the mask of a tile is one count.
#pragma once
#include "generated/ops/sparse_attention/launch.cuh"
#include "sparse/token_slice.cuh"
#include "tile/pages.cuh"

namespace rtc {

// The index of the set bit that has `rank` others below it.
RTC_FN int nth_bit(u32 bits, int rank) {
  int index = 0;
#pragma unroll
  for (int step = 16; step > 0; step /= 2)
    if (count_bits(bits << (32 - index - step)) <= rank) index += step;
  return index;
}

struct ListedRows {
  int count;
  int position;  // of this lane's row. Rows from `count` on repeat the last one
};

// A key takes two dependent loads, of its entry and of its page. So entries are loaded two tiles ahead, and pages one.
template <int kKeys>
struct ListCursor {
  const KeyLists& lists;
  const PageTable& table;
  const char *list, *table_row;
  Range visible;  // positions
  Range keys;     // of the list, from the next tile on
  Index entry;    // of the tile after the next
  Index page;     // of the next tile
  ListedRows next, taken[2];  // a reader has at most two tiles that were taken and are not yet used
  int first_key;
  bool saw_bad_page = false;

  RTC_FN ListCursor(const KeyLists& lists, const PageTable& table, const SeqSlice& token, int head, Range keys)
      : lists(lists), table(table), table_row(at(table.entries, token.cache_row)), visible(token.keys), keys(keys),
        first_key(keys.begin) {
    const TokenPlace place(lists.batch, token.q_row);
    list = at(lists.entries, place.row, place.index, head);
    entry = load_entry(keys.begin);
    look_up();
  }

  RTC_FN Index load_entry(int tile_key) const {
    const u32 key = tile_key + lane();
    if (lane() >= kKeys || key >= u32(keys.end)) return {};
    return Index::load(list + key / lists.block * lists.entries.stride[3], lists.entries.dtype);
  }

  RTC_FN void look_up() {
    const u64 position = u64(entry.low) * lists.block.value + u32(keys.begin + lane()) % lists.block;
    const bool is_listed = entry.is_below(visible.end);  // false for the -1 that pads a list
    const u32 seen = ballot(is_listed && position >= u64(visible.begin) && position < u64(visible.end));
    next = {count_bits(seen), int(position)};
    if (next.count < kLanes) {
      const int row = min(lane() % kKeys, next.count - 1);
      next.position = shuffle(next.position, next.count == kKeys ? row : nth_bit(seen, row));
    }
    if (next.count > 0) page = load_page(table.entries, table_row, u32(next.position) / table.block_size);
    entry = load_entry(keys.begin + kKeys);
  }

  RTC_FN bool is_odd(int tile_key) const { return u32(tile_key - first_key) / kKeys % 2; }
  RTC_FN ListedRows rows_of(int tile_key) const { return is_odd(tile_key) ? taken[1] : taken[0]; }

  // As in `RangeCursor`.
  template <class Copy>
  RTC_FN void take_tile(Copy copy) {
    if (keys.is_empty()) return;
    const ListedRows rows = next;
    if (is_odd(keys.begin)) taken[1] = rows; else taken[0] = rows;
    const bool exists = rows.count > 0 && page.is_below(table.pages);
    const u32 page_number = exists ? page.low : 0, offset = exists ? u32(rows.position) % table.block_size : 0;
    saw_bad_page |= rows.count > 0 && !exists;
    keys.begin += kKeys;
    look_up();
    copy(page_number, offset, rows.count);
  }
};

}  // namespace rtc
