// Finds the pages of a range of one sequence's keys, a tile at a time, for a `KvReader`.
#pragma once
#include "attention/seq_slice.cuh"
#include "tile/pages.cuh"

namespace rtc {

// As a block size: there is no block table, and the slice's cache row is its only page; or the table tells the size.
constexpr int kUnpaged = 0, kAnyBlockSize = -1;

// Each lane looks up its own row, so a tile may start anywhere and span any number of pages.
template <int kKeys, int kBlockSize>
struct RangeCursor {
  const PageTable& table;
  const char* table_row;
  Range slots;  // still to be read, counted along the table row
  Index entry;  // the page of this lane's row of the next tile
  bool saw_bad_page = false;

  RTC_FN RangeCursor(const PageTable& table, const SeqSlice& slice, Range keys)
      : table(table), table_row(at(table.entries, slice.cache_row)),
        slots{slice.first_slot + keys.begin, slice.first_slot + keys.end},
        entry{u32(kBlockSize == kUnpaged ? slice.cache_row : 0)} {
    look_up();
  }

  RTC_FN auto block_size() const {
    if constexpr (kBlockSize == kAnyBlockSize) return table.block_size;
    else return u32(max(kBlockSize, 1));
  }

  // Rows past the end repeat the last one.
  RTC_FN u32 lane_slot() const { return min(slots.begin + lane() % kKeys, slots.end - 1); }
  RTC_FN u32 lane_offset() const { return kBlockSize == kUnpaged ? lane_slot() : lane_slot() % block_size(); }
  RTC_FN bool is_bad_page() const { return !entry.is_below(table.pages); }

  RTC_FN void look_up() {
    if (kBlockSize == kUnpaged || slots.is_empty()) return;
    entry = load_page(table.entries, table_row, lane_slot() / block_size());
  }

  RTC_FN void advance() {
    slots.begin += kKeys;
    look_up();
  }

  // If there is another tile, calls copy(page, offset, count) with the place of this lane's row. Rows from `count` on
  // are not wanted, but their addresses are readable.
  template <class Copy>
  RTC_FN void take_tile(Copy copy) {
    const int count = slots.size();
    if (count > 0) {
      const u32 page = is_bad_page() ? 0 : entry.low, offset = lane_offset();
      saw_bad_page |= is_bad_page();
      advance();  // before the copies, or the look-up would queue behind them
      copy(page, offset, count);
    }
  }
};

}  // namespace rtc
