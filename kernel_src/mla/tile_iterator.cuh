// Iterates over all the tiles that an MLA block loads: for each split, kQueryTiles tiles of queries and then its keys.
// The iterator runs ahead of the GEMMs, from one split into the next.
//
// The loading threads copy a band of rows at a time, with kRowLanes threads per row. Those would all compute the same
// address, which is slow beside running wgmma. So each looks up that row of a different band: one lookup serves up to
// kRowLanes bands.
#pragma once
#include "generated/ops/mla/config.cuh"
#include "mla/key_cursor.cuh"
#include "mla/row_copy.cuh"

namespace rtc {

constexpr int kLoaders = kBandRows * kRowLanes;
constexpr int kTileBands = kTileKeys / kBandRows;
constexpr int kQueryTiles = kRows / kBandRows;        // a tile of queries is one band
constexpr bool kReadsOnce = !kSparse && kRows == 16;  // with more rows, other blocks tend to read the same keys
constexpr bool kHasRowScales = kHasScoreMods || kGroupScales != GroupScales::none;
constexpr bool kMayBeNvfp4 = kGroupScales == GroupScales::fine;
constexpr u32 kScaleWords = kGroupScales == GroupScales::floats || kMayBeNvfp4 ? 4 : 2;  // and twice that in NVFP4

// The iterator is less than kStages tiles ahead of the GEMMs, and a split has at least one tile of keys.
constexpr int kSplitsAhead = (kStages + kQueryTiles) / (kQueryTiles + 1);
using Splits = SplitRing<8>;
static_assert(2 * kSplitsAhead < 7);

struct RowScales {
  Float4 words[kMayBeNvfp4 ? 2 : 1];

  RTC_FN float& operator[](int n) { return reinterpret_cast<float*>(words)[n]; }
  RTC_FN float operator[](int n) const { return reinterpret_cast<const float*>(words)[n]; }
  RTC_FN u32 byte(int n) const { return reinterpret_cast<const u8*>(words)[n]; }
};

// The per-row data that comes with a tile.
struct TileMeta {
  static constexpr u8 kValid = 1, kNvfp4 = 2;

  RowScales scales[kHasRowScales ? kTileKeys : 1];  // a packed row's group scales, or one scale per part
  u8 flags[kTileKeys];  // sparse: whether the index was in range. The other flag is the same in all rows

  // A bit for each of the first 32 lanes, set if the key that it passes has an index out of range.
  RTC_FN u32 invalid_keys(u32 key) const {
    return kSparse ? ballot(!(kMayBeNvfp4 ? flags[key] & kValid : flags[key])) : 0;
  }
};

// The whole block calls this first. It includes the PDL wait, and ends with a block barrier.
RTC_FN void open_splits(const MlaParams& p, Splits& splits) {
  pdl_wait_and_launch_dependents();
  if (warp_in_block() == 0) splits.open(p, kSplitsAhead);
  sync_block();
}

enum class TileKind : u32 { nothing, queries, keys };

struct TileIterator {
  // Sparse keys are read many times at random, so the queries should not push them out of L2.
  using QueryCopy = RowCopy<kDtype, kLatentDim, kDtype, kSparse>;
  using KeyCopy = RowCopy<kKeepsBytes ? kDtype : kKvDtype, kLatentElements, kRopeDtype, kReadsOnce>;
  using Nvfp4Copy = Conditional<kMayBeNvfp4, RowCopy<Dtype::nvfp4, kLatentDim, kRopeDtype, kReadsOnce>, KeyCopy>::Type;

  const MlaParams& p;
  Splits& splits;
  u32 thread;        // index among the loading threads
  u32 box_keys = 0;  // rows per TMA box, or 0 if the caller cannot load tiles by TMA

  u32 kv_head = kSparse ? 0 : splits.head_tile.kv_head;
  u32 split_index = ~0u;         // counts the block's splits
  int query_tile = kQueryTiles;  // within the split
  KeyCursor cursor = {p};        // at the first key of the next lookup
  Index entry;                   // of this lane's key in the next lookup
  KeyAddress address;            // of this lane's key in the current lookup
  u32 band = 0, bands = 0, tma_bands = 0;  // of the current lookup; `band` is the tile's first

  RTC_FN Split& split() const { return splits[split_index]; }
  RTC_FN bool uses_tma() const { return band < tma_bands; }

  // With 8-bit data the two rows of a half-warp are four apart, so that they land in different banks.
  RTC_FN RowLane row_lane() const {
    const u32 n = thread / kRowLanes;
    return {kRowLanes == 8 && size_of(kKvDtype) == 1 ? (n & ~5) | n % 2 * 4 | n / 4 % 2 : n, thread % kRowLanes};
  }

  RTC_FN u32 tma_tiles_ahead() const {
    return box_keys && (cursor.position & box_keys - 1) == 0 ? cursor.size() / kTileKeys : 0;
  }

  // The key that this lane looks up, counted from the cursor. In a TMA tile, the lanes of a warp's n-th row look up the
  // tile's n-th box.
  RTC_FN u32 lookup_key() const {
    const u32 box_row = min<u32>(thread % kLanes / kRowLanes * box_keys, kTileKeys - 1);
    return row_lane().lane * kBandRows + (row_lane().lane < tma_tiles_ahead() ? box_row : row_lane().row);
  }

  RTC_FN void open_cursor(int key) {
    cursor.open(split(), splits.head_tile, key);
    entry = cursor.look_up(lookup_key());
  }

  RTC_FN void next_lookup() {
    address = KeyAddress(cursor.pool(), cursor.locate(lookup_key(), entry, split().slice), kv_head);
    band = 0;
    bands = min<u32>(ceil_div<u32>(cursor.size(), kBandRows), kRowLanes);
    tma_bands = tma_tiles_ahead();
    cursor.position += min<u32>(cursor.size(), kRowLanes * kBandRows);
    entry = cursor.look_up(lookup_key());
  }

  RTC_FN bool has_second_list_ahead() const {
    return kSparse && split_index != ~0u && cursor.list == 0 && split().keys.end > split().second_list_begin();
  }

  // Moves on to the next tile.
  RTC_FN TileKind advance() {
    if ((band += kTileBands) < bands) return TileKind::keys;
    if (query_tile == kQueryTiles && cursor.size() == 0) {
      const bool is_same_split = has_second_list_ahead();
      if (!is_same_split && !splits[split_index + 1].exists()) return TileKind::nothing;
      if (!is_same_split) ++split_index, query_tile = -1;
      open_cursor(is_same_split ? split().second_list_begin() : split().keys.begin);
    }
    if (query_tile < kQueryTiles && ++query_tile < kQueryTiles) return TileKind::queries;
    next_lookup();
    return TileKind::keys;
  }

  template <class Tile>
  RTC_FN void start_queries(Tile& to, TileMeta& meta) const {
    const SeqSlice& slice = split().slice;
    const int row = query_tile * kBandRows + row_lane().row;
    const bool wanted = row < split().rows;
    const QueryRow query(p, splits.head_tile, wanted ? row : 0);
    const auto of = [&](const QueryPart& part) { return at(part.values, slice.q_row, query.token, query.head); };
    QueryCopy::start(to, row_lane(), 0, of(p.q[0]), of(p.q[1]), wanted);
    if (kHasScoreMods && p.scales_query_parts && row_lane().lane < 2) {
      const QueryPart& part = p.q[row_lane().lane];
      meta.scales[row_lane().row][row_lane().lane] = load_scale(part.scale, slice.sequence, kv_head) *
                                                     load_scale(part.token_scale, slice.q_row, query.token, query.head);
    }
  }

  // Where the parts of a key lie, and this lane's word of its scales.
  struct Source {
    const char *latent, *rope, *scale;
    bool exists;
  };

  RTC_FN int source_lane(int in_band) const { return thread % kLanes - row_lane().lane + band + in_band; }

  RTC_FN Source at_fixed_offsets(int in_band) const {
    const u64 marked = shuffle(address.latent, source_lane(in_band));
    const char* latent = reinterpret_cast<const char*>(marked & ~u64(1));
    const KeyPool& pool = cursor.pool();
    return {latent, latent + pool.rope_distance, latent + pool.scales_distance + 4 * row_lane().lane, marked % 2 == 0};
  }

  RTC_FN void find_scattered(Source& source, int in_band) const {
    const u32 page = shuffle(address.page, source_lane(in_band)),
              offset = shuffle(address.offset, source_lane(in_band));
    source.rope = at(cursor.pool().rope, page, offset, kv_head);
    source.scale = kGroupScales != GroupScales::none
                       ? at(cursor.pool().group_scales, page, offset, kv_head) + 4 * row_lane().lane
                       : at(part_scales(), split().slice.sequence, page, offset, kv_head);
  }

  RTC_FN const Tensor& part_scales() const { return p.key_part_scales[row_lane().lane % 2]; }

  RTC_FN void start_scale(float& to, const Source& source) const {
    if (kGroupScales == GroupScales::none && !part_scales().data) {
      to = part_scales().value;
    } else {
      AsyncCopy<4> copy;
      copy.start(&to, source.scale, source.exists);
      copy.flush();
    }
  }

  template <class Tile>
  RTC_FN void start_keys(Tile& to, TileMeta& meta) const {
    Source sources[kTileBands];
#pragma unroll
    for (int n = 0; n < kTileBands; ++n) sources[n] = at_fixed_offsets(n);
    if (cursor.pool().is_scattered)
#pragma unroll
      for (int n = 0; n < kTileBands; ++n) find_scattered(sources[n], n);

    const bool has_scales = kGroupScales != GroupScales::none || (kHasScoreMods && p.scales_key_parts);
    const bool is_nvfp4 = kMayBeNvfp4 && cursor.pool().is_nvfp4;
#pragma unroll
    for (int n = 0; n < kTileBands; ++n) {
      const u32 row = n * kBandRows + row_lane().row;
      if (kSparse || kMayBeNvfp4) meta.flags[row] = sources[n].exists * TileMeta::kValid | is_nvfp4 * TileMeta::kNvfp4;
      if (has_scales && row_lane().lane < kScaleWords << is_nvfp4)
        start_scale(meta.scales[row][row_lane().lane], sources[n]);
      if (is_nvfp4) Nvfp4Copy::start(to, row_lane(), n, sources[n].latent, sources[n].rope, sources[n].exists);
      else KeyCopy::start(to, row_lane(), n, sources[n].latent, sources[n].rope, sources[n].exists);
    }
  }

  // After the wait for a tile's copies, these two convert this warp's rows of it to the type of the GEMMs.
  template <class Tile>
  RTC_FN void finish_queries(Tile& landed, const TileMeta& meta) const {
    sync_warp();
    if (kHasScoreMods && p.scales_query_parts) QueryCopy::scale<1>(landed, row_lane(), meta.scales);
  }

  template <class Tile>
  RTC_FN void finish_keys(Tile& landed, const TileMeta& meta) const {
    sync_warp();
    const auto of_band = [&](int n) -> const RowScales& { return meta.scales[n * kBandRows + row_lane().row]; };
    const auto from_exponent = [](u32 byte) { return byte ? power_of_two(int(byte) - 127) : 0x1p-127f; };
    if constexpr (kMayBeNvfp4) {
      if (meta.flags[row_lane().row] & TileMeta::kNvfp4)
        return Nvfp4Copy::Latent::scale<kTileBands>(landed, row_lane(), [&](int in_band, int first, u32 lane_offset) {
          return group_scale(of_band(in_band).byte((first + lane_offset) / 16), 0);
        });
      KeyCopy::Latent::scale<kTileBands>(landed, row_lane(), [&](int in_band, int first, u32 lane_offset) {
        return from_exponent(of_band(in_band).byte((first + lane_offset) / 32));
      });
    } else if constexpr (kGroupScales != GroupScales::none) {
      Float4 scales[kTileBands];
#pragma unroll
      for (int n = 0; n < kTileBands; ++n) scales[n] = of_band(n).words[0];
      KeyCopy::Latent::scale<kTileBands>(landed, row_lane(), [&](int in_band, int first, u32 lane_offset) {
        if (kGroupScales == GroupScales::floats) return scales[in_band][first / 128];
        return from_exponent(bit_cast<u32>(scales[in_band][first / 256]) >> (first + lane_offset) / 64 % 4 * 8 & 0xff);
      });
    } else {
      if (kHasScoreMods && p.scales_key_parts) return KeyCopy::scale<kTileBands>(landed, row_lane(), meta.scales);
      KeyCopy::Latent::widen<kTileBands>(landed, row_lane());
    }
    KeyCopy::Rope::widen<kTileBands>(landed, row_lane());
  }
};

}  // namespace rtc
