// Where the keys of an MLA piece lie, by way of a block table or of lists. Nothing that it reads is trusted.
// Lanes do not part ways here, which lets ptxas keep all that they agree on in uniform registers.
#pragma once
#include "mla/splits.cuh"

namespace rtc {

// A stretch of a block table's row, in slots, or of a list, in entries.
struct Run {
  const Mla& p;
  const char* row = nullptr;
  u32 position = 0, end = 0, list = 0;

  RTC_FN const KeyPool& pool() const { return p.pools[kSparse ? list : 0]; }
  RTC_FN u32 size() const { return end - position; }

  // From `key` of the piece to the end of the piece, or of the list that the key is in.
  RTC_FN void open(const Piece& piece, const Column& column, int key) {
    if constexpr (kSparse) {
      const int second = piece.second_list_begin();
      list = key >= second;
      row = at(pool().indices, piece.task.q_row, QueryRow(p, column, 0).token);
      position = list ? key - second : key;
      end = max<int>(list ? piece.keys.end - second : min(piece.keys.end, piece.first_list), position);
    } else {
      row = at(p.table, piece.task.cache_row);
      position = piece.task.first_slot + key;
      end = piece.task.first_slot + piece.keys.end;
    }
  }

  RTC_FN Index page_of(const char* table_row, u32 slot) const {
    return load_page(p.table, table_row, slot / p.pools[0].block_size);
  }

  // Starts to read about the key that is `ahead` of the position, or else about the last one.
  RTC_FN Index look_up(u32 ahead) const {
    if (size() == 0) return {};
    const u32 along = min(position + ahead, end - 1);
    return kSparse ? Index::load(row + along * pool().indices.stride[2], pool().indices.dtype) : page_of(row, along);
  }

  // A key that counts and has no page spoils its task.
  RTC_FN Place place_of(u32 ahead, Index entry, Task& task) const {
    const Divisor& block_size = pool().block_size;
    bool counts = ahead < size();
    u32 slot = position + ahead;
    if constexpr (kSparse) {
      counts &= entry.is_below(pool().index_limit);
      slot = counts ? entry.low : 0;
      entry = p.table.data ? page_of(at(p.table, task.cache_row), slot) : Index{slot / block_size};
    }
    const bool has_page = entry.is_below(pool().pages), exists = counts & has_page;
    if (counts & !has_page) task.faulty = true;
    return {exists ? entry.low : 0, slot % block_size, exists};
  }
};

// A lane's key of the batch, which it hands to the lanes that need it.
struct FoundKey {
  u32 page, offset;
  u64 latent;  // its address, plus 1 if it does not exist

  FoundKey() = default;

  RTC_FN FoundKey(const KeyPool& pool, const Place& place, u32 head)
      : page(place.page), offset(place.offset), latent(u64(at(pool.latent, page, offset, head)) + !place.exists) {}
};

}  // namespace rtc
