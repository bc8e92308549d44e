// Attention of many query tokens a sequence, on warp-level matrix instructions.
//
// Roles.   A block takes one work item (attention/tile_scheduler.cuh). Each warp owns kGroups times 16 of its query
//          rows. Where V is too wide for one warp's registers, kSlices warps have the same rows and
//          share out the channels.
// Memory.  One tile each of Q, K and V. V is copied while Q K^T is computed, and the next K during P V.
//          8-bit data is widened where it lands. kValueQuery adds a tile of queries for V, and kMasked two of the mask.
// Sync.    Two block barriers a tile. Each says that one of K and V has landed and the other is free.
#include "attention/prefill/column_mask.cuh"
#include "attention/prefill/query_block.cuh"
#include "attention/epilogue.cuh"
#include "generated/spec.cuh"

namespace rtc {

constexpr int kRows = kWarps / kSlices * kGroups * 16;
constexpr int kKeyBlocks = kTileKeys / 16;
constexpr int kSliceBlocks = (kValueDim - 1) / (16 * kSlices) + 1;  // hipRTC takes ceil_div here for a host call

using QTile = SharedTile<kDtype, kRows, kHeadDim>;
using KTile = SharedTile<kDtype, kTileKeys, kHeadDim>;
using VTile = SharedTile<kDtype, kTileKeys, kValueDim>;
using ValueQTile = SharedTile<kDtype, kValueQuery ? kRows : 16, kValueQuery ? kValueDim : 8>;
using Block = QueryBlock<kDtype, kTileKeys, kRules>;

struct Shared {
  QTile q;
  KTile k;
  VTile v;
  Work work;
  TokenScales<kTileKeys> scales[2];  // of even and odd tiles, since they outlive their K
  TileMask<kMasked ? kTileKeys : 2> masks[2];
  ValueQTile value_q;  // last, because it has no room unless it is used
};
static_assert(sizeof(Shared) - (kValueQuery ? 0 : sizeof(ValueQTile)) <= kSharedBytes);

// A warp's part in loading a tile of keys: bands of at least 16 rows, so some warps may have none.
template <class Tile>
struct Band {
  static constexpr int kCount = max(kTileKeys / kWarps, 16);
  typename Tile::template Fill<kCount, kKvDtype> fill;

  static RTC_FN int first() { return warp_in_block() * kCount; }
  static RTC_FN bool exists() { return kCount * kWarps == kTileKeys || first() < kTileKeys; }

  RTC_FN void start(Tile& tile, const Tensor& from, const KeyRow& row, const Work& work, int key) {
    if (exists()) row.start(fill, tile, from, work, key, first());
  }

  // Afterwards the whole block sees the tile.
  RTC_FN void finish(Tile& tile) const {
    if (exists()) fill.release();
    commit_copies();
    wait_for_copies<0>();
    if (exists()) fill.widen(tile, first());
    sync_block();
  }
};

template <class Tile>
RTC_FN void copy_queries(Tile& tile, const Tensor& from, const Prefill& p, const Work& work) {
#pragma unroll 1
  for (int first = 16 * warp_in_block(); first < kRows; first += 16 * kWarps) {
    const TileRow row(p.tiling, first + lane() % 16);
    const int token = work.first_token + min<int>(row.token, work.task.tokens - 1);
    typename Tile::template Fill<16, kDtype> fill;
    fill.start(tile, first, at(from, work.task.q_row, token, work.first_head + row.head), {0, 16});
    fill.release();
  }
}

// s += keys queries^T
template <class QueryTile, class KeyTile>
RTC_FN void add_dots(WideMma::C (&s)[kGroups][kKeyBlocks], const QueryTile& queries, int first_row,
                     const KeyTile& keys) {
  // Widening needs some of the registers that loading far ahead would take.
  constexpr int kAtOnce = kKvDtype == kDtype ? KeyTile::kSteps : 4;
#pragma unroll kAtOnce
  for (int step = 0; step < KeyTile::kSteps; ++step) {
    WideMma::B q[kGroups];
#pragma unroll
    for (int g = 0; g < kGroups; ++g) q[g] = WideMma::load_b(queries, first_row + 16 * g, 32 * step);
#pragma unroll
    for (int b = 0; b < kKeyBlocks; ++b) {
      const WideMma::A k = WideMma::load(keys, 16 * b, 32 * step);
#pragma unroll
      for (int g = 0; g < kGroups; ++g) WideMma::accumulate<kDtype>(s[g][b], k, q[g]);
    }
  }
}

// out += values^T weights
RTC_FN void add_values(WideMma::C (&out)[kGroups][kSliceBlocks], const WideMma::C (&weights)[kGroups][kKeyBlocks],
                       const VTile& values, int first_channel) {
#pragma unroll
  for (int b = 0; b < kKeyBlocks; ++b) {
    WideMma::B rounded[kGroups];
#pragma unroll
    for (int g = 0; g < kGroups; ++g) rounded[g] = WideMma::to_b<kDtype>(weights[g][b]);
#pragma unroll
    for (int f = 0; f < kSliceBlocks; ++f) {
      const WideMma::A v = WideMma::load_transposed(values, 16 * b, 2 * first_channel + 32 * f);
#pragma unroll
      for (int g = 0; g < kGroups; ++g) WideMma::accumulate<kDtype>(out[g][f], v, rounded[g]);
    }
  }
}

RTC_FN int first_row_of_warp() { return warp_in_block() / kSlices * kGroups * 16; }

RTC_FN void attend(const Prefill& p, Shared& smem) {
  const Work& work = smem.work;
  const int first_row = first_row_of_warp();
  const int first_channel = warp_in_block() % kSlices * kSliceBlocks * 16;
  Band<KTile> k;
  Band<VTile> v;
  const auto look_up = [&](int key) { return KeyRow(p.cache, work, key + k.first() + lane() % k.kCount); };
  const auto start_keys = [&](const KeyRow& row, int key, int parity) {
    k.start(smem.k, p.cache.k, row, work, key);
    if (Block::kExtras && k.exists()) row.copy_scales(smem.scales[parity], p.cache, work, key, k.first(), k.kCount);
    if (kMasked && warp_in_block() == 0) smem.masks[parity].start_copy(p.column_mask, work, key);
  };

  KeyRow row = look_up(work.span.begin);
  copy_queries(smem.q, p.q, p, work);
  if constexpr (kValueQuery) copy_queries(smem.value_q, p.value_q, p, work);
  start_keys(row, work.span.begin, 0);

  Block::Softmax softmax[kGroups];
  WideMma::C out[kGroups][kSliceBlocks] = {};
  TileWalk<kTileKeys, kMasked> walk;
#pragma unroll 1
  for (int key = work.span.begin, next, parity = 0; key < work.span.end; key = next, parity ^= 1) {
    k.finish(smem.k);
    v.start(smem.v, p.cache.v, row, work, key);
    next = walk.after(key, p, work);
    row = look_up(next);
    WideMma::C s[kGroups][kKeyBlocks] = {};
    add_dots(s, smem.q, first_row, smem.k);

    v.finish(smem.v);
    if (next < work.span.end) start_keys(row, next, parity ^ 1);
    if constexpr (kValueQuery) add_dots(s, smem.value_q, first_row, smem.v);
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      Block rows = {p, work, first_row + 16 * g, softmax[g]};
      rows.apply_rules(s[g], key, smem.scales[parity]);
      if constexpr (kMasked) smem.masks[parity].hide(rows.scores(s[g], key));
      rows.prepare(s[g], smem.scales[parity]).apply(out[g]);
#pragma unroll
      for (int b = 0; b < kKeyBlocks; ++b) s[g][b] = rows.weigh(s[g], b, smem.scales[parity]);
    }
    add_values(out, s, smem.v, first_channel);
  }
  static_assert(kWarps * sizeof(WideMma::Scratch) <= sizeof(QTile));
  auto& scratch = reinterpret_cast<WideMma::Scratch*>(&smem.q)[warp_in_block()];
#pragma unroll
  for (int g = 0; g < kGroups; ++g) {
    const ResultRows rows(Block{p, work, first_row_of_warp() + 16 * g, softmax[g]}, first_channel == 0);
    rows.store<kDtype, kValueDim, kSliceBlocks>(out[g], first_channel, p.output.out.dtype, scratch);
  }
}

RTC_KERNEL(prefill, Prefill, kWarps) {
  Shared& smem = *reinterpret_cast<Shared*>(shared_memory());
  follow_previous_kernel();
  if (block_index() >= count_items(p.tiling)) return;
  if (thread_index() == 0) describe_work<kTileKeys, kMasked>(smem.work, p, block_index());
  if (kMasked && warp_in_block() == 0) trim_span<kTileKeys>(smem.work, p.column_mask);
  sync_block();
  attend(p, smem);
}

}  // namespace rtc
