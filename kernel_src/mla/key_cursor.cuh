// Where the keys of an MLA split lie, by way of a block table or of sparse index lists. Either may hold anything, so
// every index is checked. Lanes do not diverge here, which lets ptxas keep warp-uniform values in uniform registers.
#pragma once
#include "mla/splits.cuh"

namespace rtc {

// A position in a range of a block table's row, counted in slots, or of an index list, counted in entries.
struct KeyCursor {
  const MlaParams& p;
  const char* row = nullptr;
  u32 position = 0, end = 0, list = 0;

  RTC_FN const KeyPool& pool() const { return p.pools[kSparse ? list : 0]; }
  RTC_FN u32 size() const { return end - position; }

  // Covers the keys from `key` of the split to the end of the split, or to the end of the list that the key is in.
  RTC_FN void open(const Split& split, const HeadTile& head_tile, int key) {
    if constexpr (kSparse) {
      const int second = split.second_list_begin();
      list = key >= second;
      row = at(pool().indices, split.slice.q_row, QueryRow(p, head_tile, 0).token);
      position = list ? key - second : key;
      end = max<int>(list ? split.keys.end - second : min(split.keys.end, split.first_list), position);
    } else {
      row = at(p.table, split.slice.cache_row);
      position = split.slice.first_slot + key;
      end = split.slice.first_slot + split.keys.end;
    }
  }

  RTC_FN Index page_of(const char* table_row, u32 slot) const {
    return load_page(p.table, table_row, slot / p.pools[0].block_size);
  }

  // Starts to load the index of the key that lies `ahead` of the position, or of the last key if there are fewer.
  RTC_FN Index look_up(u32 ahead) const {
    if (size() == 0) return {};
    const u32 index = min(position + ahead, end - 1);
    return kSparse ? Index::load(row + index * pool().indices.stride[2], pool().indices.dtype) : page_of(row, index);
  }

  // A valid key that has no page makes its slice faulty.
  RTC_FN CacheLocation locate(u32 ahead, Index entry, SeqSlice& slice) const {
    const Divisor& block_size = pool().block_size;
    bool is_valid = ahead < size();
    u32 slot = position + ahead;
    if constexpr (kSparse) {
      is_valid &= entry.is_below(pool().index_limit);
      slot = is_valid ? entry.low : 0;
      entry = p.table.data ? page_of(at(p.table, slice.cache_row), slot) : Index{slot / block_size};
    }
    const bool has_page = entry.is_below(pool().pages), exists = is_valid & has_page;
    if (is_valid & !has_page) slice.faulty = true;
    return {exists ? entry.low : 0, slot % block_size, exists};
  }
};

// The address of a key that one lane has looked up, and shuffles to the lanes that copy the key.
struct KeyAddress {
  u32 page, offset;
  u64 latent;  // the address of its latent part, plus 1 if the key does not exist

  KeyAddress() = default;

  RTC_FN KeyAddress(const KeyPool& pool, const CacheLocation& location, u32 head)
      : page(location.page), offset(location.offset),
        latent(u64(at(pool.latent, page, offset, head)) + !location.exists) {}
};

}  // namespace rtc
