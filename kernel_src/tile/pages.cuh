// Paged addressing: from a slot along a row of a block table to a page of the cache and an offset in it.
#pragma once
#include "generated/ops/kv_cache/layout.cuh"
#include "tile/tensor.cuh"

namespace rtc {

// An int32 or int64 index of a page or a slot. Its two words are kept apart until it is used, because combining them
// would wait for the load. The default value is out of range.
struct Index {
  u32 low = ~0u, high = 0;

  static RTC_FN Index load(const char* from, Dtype type) {
    return {read<u32>(RTC_GLOBAL(from)), type == Dtype::int64 ? read<u32>(RTC_GLOBAL(from) + 4) : 0};
  }

  RTC_FN bool is_below(u32 limit) const { return (high == 0) & (low < limit); }  // false if negative
};

// Entry n of the block table's row that starts at `row`.
RTC_FN Index load_page(const Tensor& table, const char* row, u32 n) {
  return Index::load(row + n * table.stride[1], table.dtype);
}

struct CacheLocation {
  u32 page, offset;
  bool exists;
};

// For a slot that is known to lie within the row.
RTC_FN CacheLocation locate_in_row(const PageTable& table, u32 row, u32 slot) {
  if (!table.entries.data) return {row, slot, row < table.pages};
  const Index page = load_page(table.entries, at(table.entries, row), slot / table.block_size);
  return {page.low, slot % table.block_size, page.is_below(table.pages)};
}

RTC_FN CacheLocation locate(const PageTable& table, u32 row, u64 slot) {
  return slot < table.row_slots ? locate_in_row(table, row, slot) : CacheLocation{};
}

}  // namespace rtc
