// Prefill: attention of many query tokens per sequence, on warp-level MMA instructions.
//
// Roles.   A block takes one work tile (attention/tile_scheduler.cuh). Each warp owns kMTiles times 16 of its query
//          rows. If V is too wide for one warp's registers, kChannelWarps warps have the same rows and divide the
//          channels.
// Memory.  One tile each of Q, K and V. V is loaded during Q K^T, and the next K during P V. 8-bit data is widened in
//          place. kValueQuery adds a tile of queries for V, and kMasked two tiles of the mask.
// Sync.    Two block barriers per KV tile. Each says that one of K and V has landed and that the other is free.
#include "attention/prefill/column_mask.cuh"
#include "attention/prefill/query_block.cuh"
#include "attention/epilogue.cuh"
#include "generated/spec.cuh"

namespace rtc {

constexpr int kRows = kWarps / kChannelWarps * kMTiles * 16;
constexpr int kKeyBlocks = kTileKeys / 16;
constexpr int kOutBlocks = (kValueDim - 1) / (16 * kChannelWarps) + 1;  // hipRTC would treat ceil_div as a host call

using QTile = SharedTile<kDtype, kRows, kHeadDim>;
using KTile = SharedTile<kDtype, kTileKeys, kHeadDim>;
using VTile = SharedTile<kDtype, kTileKeys, kValueDim>;
using ValueQTile = SharedTile<kDtype, kValueQuery ? kRows : 16, kValueQuery ? kValueDim : 8>;
using Block = QueryBlock<kDtype, kTileKeys, kScoreMods>;

struct Shared {
  QTile q;
  KTile k;
  VTile v;
  WorkTile work;
  TokenScales<kTileKeys> scales[2];  // of even and odd tiles, since they outlive their K
  TileMask<kMasked ? kTileKeys : 2> masks[2];
  ValueQTile value_q;  // last, because it is allocated only if it is used
};
static_assert(sizeof(Shared) - (kValueQuery ? 0 : sizeof(ValueQTile)) <= kSharedBytes);

// A warp's part in loading a KV tile: a band of at least 16 rows, so some warps may have none.
template <class Tile>
struct Band {
  static constexpr int kCount = max(kTileKeys / kWarps, 16);
  typename Tile::template Fill<kCount, kKvDtype> fill;

  static RTC_FN int first() { return warp_in_block() * kCount; }
  static RTC_FN bool exists() { return kCount * kWarps == kTileKeys || first() < kTileKeys; }

  RTC_FN void start(Tile& tile, const Tensor& from, const KeyRow& row, const WorkTile& work, int key) {
    if (exists()) row.start(fill, tile, from, work, key, first());
  }

  // Afterwards the whole block sees the tile.
  RTC_FN void finish(Tile& tile) const {
    if (exists()) fill.flush();
    commit_copies();
    wait_for_copies<0>();
    if (exists()) fill.widen(tile, first());
    sync_block();
  }
};

template <class Tile>
RTC_FN void copy_queries(Tile& tile, const Tensor& from, const PrefillParams& p, const WorkTile& work) {
#pragma unroll 1
  for (int first = 16 * warp_in_block(); first < kRows; first += 16 * kWarps) {
    const TileRow row(p.tiling, first + lane() % 16);
    const int token = work.first_token + min<int>(row.token, work.slice.tokens - 1);
    typename Tile::template Fill<16, kDtype> fill;
    fill.start(tile, first, at(from, work.slice.q_row, token, work.first_head + row.head), {0, 16});
    fill.flush();
  }
}

// s += keys queries^T
template <class QueryTile, class KeyTile>
RTC_FN void gemm_qk(WideMma::C (&s)[kMTiles][kKeyBlocks], const QueryTile& queries, int first_row,
                    const KeyTile& keys) {
  // Widening needs some of the registers that loading far ahead would take.
  constexpr int kAtOnce = kKvDtype == kDtype ? KeyTile::kSteps : 4;
#pragma unroll kAtOnce
  for (int step = 0; step < KeyTile::kSteps; ++step) {
    WideMma::B q[kMTiles];
#pragma unroll
    for (int m = 0; m < kMTiles; ++m) q[m] = WideMma::load_b(queries, first_row + 16 * m, 32 * step);
#pragma unroll
    for (int b = 0; b < kKeyBlocks; ++b) {
      const WideMma::A k = WideMma::load(keys, 16 * b, 32 * step);
#pragma unroll
      for (int m = 0; m < kMTiles; ++m) WideMma::accumulate<kDtype>(s[m][b], k, q[m]);
    }
  }
}

// acc_o += values^T probs
RTC_FN void gemm_pv(WideMma::C (&acc_o)[kMTiles][kOutBlocks], const WideMma::C (&probs)[kMTiles][kKeyBlocks],
                    const VTile& values, int first_channel) {
#pragma unroll
  for (int b = 0; b < kKeyBlocks; ++b) {
    WideMma::B rounded[kMTiles];
#pragma unroll
    for (int m = 0; m < kMTiles; ++m) rounded[m] = WideMma::to_b<kDtype>(probs[m][b]);
#pragma unroll
    for (int f = 0; f < kOutBlocks; ++f) {
      const WideMma::A v = WideMma::load_transposed(values, 16 * b, 2 * first_channel + 32 * f);
#pragma unroll
      for (int m = 0; m < kMTiles; ++m) WideMma::accumulate<kDtype>(acc_o[m][f], v, rounded[m]);
    }
  }
}

RTC_FN int first_row_of_warp() { return warp_in_block() / kChannelWarps * kMTiles * 16; }

RTC_FN void attend(const PrefillParams& p, Shared& smem) {
  const WorkTile& work = smem.work;
  const int first_row = first_row_of_warp();
  const int first_channel = warp_in_block() % kChannelWarps * kOutBlocks * 16;
  Band<KTile> k;
  Band<VTile> v;
  const auto look_up = [&](int key) { return KeyRow(p.cache, work, key + k.first() + lane() % k.kCount); };
  const auto start_keys = [&](const KeyRow& row, int key, int parity) {
    k.start(smem.k, p.cache.k, row, work, key);
    if (Block::kHasScoreMods && k.exists())
      row.copy_scales(smem.scales[parity], p.cache, work, key, k.first(), k.kCount);
    if (kMasked && warp_in_block() == 0) smem.masks[parity].start_copy(p.column_mask, work, key);
  };

  KeyRow row = look_up(work.keys.begin);
  copy_queries(smem.q, p.q, p, work);
  if constexpr (kValueQuery) copy_queries(smem.value_q, p.value_q, p, work);
  start_keys(row, work.keys.begin, 0);

  Block::Softmax softmax[kMTiles];
  WideMma::C acc_o[kMTiles][kOutBlocks] = {};
  TileWalk<kTileKeys, kMasked> walk;
#pragma unroll 1
  for (int key = work.keys.begin, next, parity = 0; key < work.keys.end; key = next, parity ^= 1) {
    k.finish(smem.k);
    v.start(smem.v, p.cache.v, row, work, key);
    next = walk.after(key, p, work);
    row = look_up(next);
    WideMma::C s[kMTiles][kKeyBlocks] = {};
    gemm_qk(s, smem.q, first_row, smem.k);

    v.finish(smem.v);
    if (next < work.keys.end) start_keys(row, next, parity ^ 1);
    if constexpr (kValueQuery) gemm_qk(s, smem.value_q, first_row, smem.v);
#pragma unroll
    for (int m = 0; m < kMTiles; ++m) {
      Block block = {p, work, first_row + 16 * m, softmax[m]};
      block.apply_mods_and_mask(s[m], key, smem.scales[parity]);
      if constexpr (kMasked) smem.masks[parity].hide(block.scores(s[m], key));
      block.update_max(s[m], smem.scales[parity]).apply(acc_o[m]);
#pragma unroll
      for (int b = 0; b < kKeyBlocks; ++b) s[m][b] = block.exp_scores(s[m], b, smem.scales[parity]);
    }
    gemm_pv(acc_o, s, smem.v, first_channel);
  }
  static_assert(kWarps * sizeof(WideMma::Scratch) <= sizeof(QTile));
  auto& scratch = reinterpret_cast<WideMma::Scratch*>(&smem.q)[warp_in_block()];
#pragma unroll
  for (int m = 0; m < kMTiles; ++m) {
    const Epilogue epilogue(Block{p, work, first_row_of_warp() + 16 * m, softmax[m]}, first_channel == 0);
    epilogue.store<kDtype, kValueDim, kOutBlocks>(acc_o[m], first_channel, p.output.out.dtype, scratch);
  }
}

RTC_KERNEL(prefill, PrefillParams, kWarps) {
  Shared& smem = *reinterpret_cast<Shared*>(shared_memory());
  pdl_wait_and_launch_dependents();
  if (block_index() >= count_work_tiles(p.tiling)) return;
  if (thread_index() == 0) describe_work<kTileKeys, kMasked>(smem.work, p, block_index());
  if (kMasked && warp_in_block() == 0) trim_masked_tiles<kTileKeys>(smem.work, p.column_mask);
  sync_block();
  attend(p, smem);
}

}  // namespace rtc
