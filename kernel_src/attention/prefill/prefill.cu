// Prefill: attention of many query tokens per sequence, on warp-level MMA instructions.
//
// Roles.   A block takes one work tile (attention/tile_scheduler.cuh). Each warp owns kMTiles times 16 of its query
//          rows. If V is too wide for one warp's registers, kChannelWarps warps have the same rows and divide the
//          channels.
// Memory.  One tile each of Q, K and V. V is loaded during Q K^T, and the next K during P V. Quantised data is widened
//          in place. kValueQuery adds a tile of queries for V, and kMasked two tiles of the mask. Where shared memory
//          is small, Q stays in registers if they have room (kQInRegisters).
// Sync.    Two block barriers per KV tile. Each says that one of K and V has landed and that the other is free.
#include "attention/prefill/column_mask.cuh"
#include "attention/prefill/query_block.cuh"
#include "attention/epilogue.cuh"
#include "generated/spec.cuh"
#include "tile/transposed_tile.cuh"

namespace rtc {

constexpr int kRows = kWarps / kChannelWarps * kMTiles * 16;
constexpr int kKeyBlocks = kTileKeys / 16;
static_assert(kKeyBlocks % kMmaDepth == 0);
// Compilers put off Q K^T until after the stores of V, whose loads it should hide. So the softmax hides them.
constexpr bool kSoftmaxFirst = !kAsyncCopy && !kValueQuery;
constexpr int kOutBlocks = (kValueDim - 1) / (16 * kChannelWarps) + 1;  // hipRTC would treat ceil_div as a host call

using QTile = SharedTile<kDtype, kRows, kHeadDim>;
using KTile = SharedTile<kDtype, kTileKeys, kHeadDim>;
using VTile = Conditional<kValueQuery || kKvDtype == Dtype::nvfp4, SharedTile<kDtype, kTileKeys, kValueDim>,
                          ValueTile<kDtype, kTileKeys, kValueDim>>::Type;
using ValueQTile = SharedTile<kDtype, kValueQuery ? kRows : 16, kValueQuery ? kValueDim : 8>;
using Block = QueryBlock<kDtype>;

struct Shared {
  Conditional<kQInRegisters, WideMma::Scratch[kWarps], QTile>::Type q;  // and then the epilogue's scratch
  KTile k;
  VTile v;
  WorkTile work;
  TokenScales<kTileKeys> scales[2];  // of even and odd tiles, since they outlive their K
  TileMask<kMasked ? kTileKeys : 2> masks[2];
  ValueQTile value_q;  // last, because it is allocated only if it is used
};
static_assert(sizeof(Shared) - (kValueQuery ? 0 : sizeof(ValueQTile)) <= kSharedBytes);

// A warp's part in loading a KV tile: a band of rows. It has a least size, so some warps may have none.
template <class Tile>
struct Band {
  static constexpr int kLeast = kAsyncCopy || (kLanes == 64 && kKvDtype != kDtype) ? 16 : 8;
  static constexpr int kCount = max(kTileKeys / kWarps, kLeast);
  FillFrom<Tile, kCount, kKvDtype> fill;

  static RTC_FN int first() { return warp_in_block() * kCount; }
  static RTC_FN bool exists() { return kCount * kWarps == kTileKeys || first() < kTileKeys; }

  RTC_FN void start(Tile& tile, CacheSide from, const KeyRow& row, const WorkTile& work, int key) {
    if (exists()) row.start(fill, tile, from, work, key, first());
    else fill = {};  // or the last copies would keep their registers through the whole loop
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

// Rows past the last token repeat it.
RTC_FN const char* query_at(const Tensor& queries, const PrefillParams& p, const WorkTile& work, int tile_row) {
  const TileRow row(p.tiling, tile_row);
  const int token = work.first_token + min<int>(row.token, work.slice.tokens - 1);
  return at(queries, work.slice.q_row, token, work.first_head + row.head);
}

template <class Tile>
RTC_FN void copy_queries(Tile& tile, const Tensor& from, const PrefillParams& p, const WorkTile& work) {
#pragma unroll 1
  for (int first = 16 * warp_in_block(); first < kRows; first += 16 * kWarps) {
    typename Tile::template Fill<16, kDtype> fill;
    fill.start(tile, first, query_at(from, p, work, first + lane() % 16), {0, 16});
    fill.flush();
  }
}

// A warp's query rows, as operands that stay in registers.
struct QueryFragments {
  static constexpr int kSteps = (KTile::kSteps + kMmaDepth - 1) / kMmaDepth * kMmaDepth;
  WideMma::B operands[kMTiles][kSteps];

  // A word of an operand lies where a pair of accumulators does.
  RTC_FN void load(const PrefillParams& p, const WorkTile& work, int first_row) {
#pragma unroll
    for (int m = 0; m < kMTiles; ++m)
#pragma unroll
      for (int i = 0; i < WideMma::kValues; i += 2) {
        const char* query = query_at(p.q, p, work, first_row + 16 * m + WideMma::col(WideMma::lane_col(i)));
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          const int channel = 16 * step + WideMma::row(i);
          const bool exists = 16 * step + 16 <= kHeadDim || channel < kHeadDim;
          operands[m][step].r[i / 2] = exists ? read<u32>(query + 2 * channel) : 0;
        }
      }
  }
};

template <class Tile>
RTC_FN WideMma::B operand_of(const Tile& queries, int first_row, int m, int step) {
  return WideMma::load_b(queries, first_row + 16 * m, 32 * step);
}

RTC_FN WideMma::B operand_of(const QueryFragments& queries, int, int m, int step) { return queries.operands[m][step]; }

// s += keys queries^T
template <class Queries, class KeyTile>
RTC_FN void gemm_qk(WideMma::C (&s)[kMTiles][kKeyBlocks], const Queries& queries, int first_row, const KeyTile& keys) {
  // Widening and copies through registers need some of the registers that loading far ahead would take.
  constexpr int kAtOnce = (kKvDtype == kDtype && kAsyncCopy) || kQInRegisters ? KeyTile::kSteps : 4;
#pragma unroll kAtOnce
  for (int step = 0; step < KeyTile::kSteps; step += kMmaDepth) {
    WideMma::B q[kMTiles][kMmaDepth];
#pragma unroll
    for (int n = 0; n < kMTiles * kMmaDepth; ++n)
      q[n / kMmaDepth][n % kMmaDepth] = operand_of(queries, first_row, n / kMmaDepth, step + n % kMmaDepth);
#pragma unroll
    for (int b = 0; b < kKeyBlocks; ++b) {
      WideMma::A k[kMmaDepth];
#pragma unroll
      for (int d = 0; d < kMmaDepth; ++d) k[d] = WideMma::load(keys, 16 * b, 32 * (step + d));
#pragma unroll
      for (int m = 0; m < kMTiles; ++m) accumulate<kDtype>(s[m][b], k, q[m]);
    }
  }
#pragma unroll
  for (int m = 0; m < kMTiles; ++m) finish_products(s[m]);
}

// acc_o += values^T probs
RTC_FN void gemm_pv(WideMma::C (&acc_o)[kMTiles][kOutBlocks], const WideMma::C (&probs)[kMTiles][kKeyBlocks],
                    const VTile& values, int first_channel) {
#pragma unroll
  for (int b = 0; b < kKeyBlocks; b += kMmaDepth) {
    WideMma::B rounded[kMTiles][kMmaDepth];
#pragma unroll
    for (int n = 0; n < kMTiles * kMmaDepth; ++n)
      rounded[n / kMmaDepth][n % kMmaDepth] = WideMma::to_b<kDtype>(probs[n / kMmaDepth][b + n % kMmaDepth]);
#pragma unroll
    for (int f = 0; f < kOutBlocks; ++f) {
      WideMma::A v[kMmaDepth];
#pragma unroll
      for (int d = 0; d < kMmaDepth; ++d)
        v[d] = values.load_transposed<WideMma>(16 * (b + d), 2 * first_channel + 32 * f);
#pragma unroll
      for (int m = 0; m < kMTiles; ++m) accumulate<kDtype>(acc_o[m][f], v, rounded[m]);
    }
  }
}

RTC_FN int first_row_of_warp() { return warp_in_block() / kChannelWarps * kMTiles * 16; }

template <class Shared>  // so that `if constexpr` discards what does not fit its members
RTC_FN void attend(const PrefillParams& p, Shared& smem) {
  const WorkTile& work = smem.work;
  const int first_row = first_row_of_warp();
  const int first_channel = warp_in_block() % kChannelWarps * kOutBlocks * 16;
  Band<KTile> k;
  Band<VTile> v;
  const auto look_up = [&](int key) { return KeyRow(p.cache, work, key + k.first() + lane() % k.kCount); };
  const auto start_keys = [&](const KeyRow& row, int key, int parity) {
    k.start(smem.k, keys_of(p.cache), row, work, key);
    if (!kAsyncCopy && key >= work.keys.end) return;
    if (kHasRunTimeMods && k.exists())
      row.copy_scales(smem.scales[parity], p.cache, work, key, k.first(), k.kCount);
    if (kMasked && warp_in_block() == 0) smem.masks[parity].start_copy(p.column_mask, work, key);
  };

  KeyRow row = look_up(work.keys.begin);
  QueryFragments q;
  if constexpr (kQInRegisters) q.load(p, work, first_row);
  else copy_queries(smem.q, p.q, p, work);
  if constexpr (kValueQuery) copy_queries(smem.value_q, p.value_q, p, work);
  start_keys(row, work.keys.begin, 0);

  Block::Softmax softmax[kMTiles];
  WideMma::C acc_o[kMTiles][kOutBlocks] = {};
  TileWalk<kTileKeys, kMasked> walk;
#pragma unroll 1
  for (int key = work.keys.begin, next, parity = 0; key < work.keys.end; key = next, parity ^= 1) {
    k.finish(smem.k);
    v.start(smem.v, values_of(p.cache), row, work, key);
    next = walk.after(key, p, work);
    row = look_up(next);
    WideMma::C s[kMTiles][kKeyBlocks] = {};
    if constexpr (kQInRegisters) gemm_qk(s, q, first_row, smem.k);
    else gemm_qk(s, smem.q, first_row, smem.k);

    const auto finish_values_and_start_keys = [&] {
      v.finish(smem.v);
      // Copies into registers also start after the last tile, because a branch around them would cost moves.
      if (!kAsyncCopy || next < work.keys.end) start_keys(row, next, parity ^ 1);
    };
    if constexpr (!kSoftmaxFirst) finish_values_and_start_keys();
    if constexpr (kValueQuery) gemm_qk(s, smem.value_q, first_row, smem.v);
#pragma unroll
    for (int m = 0; m < kMTiles; ++m) {
      Block block = {p, work, first_row + 16 * m, softmax[m]};
      block.apply_mods_and_mask(s[m], key, smem.scales[parity]);
      if constexpr (kMasked) smem.masks[parity].hide(block.scores(s[m], key));
      block.update_max(s[m], block.find_max(s[m], smem.scales[parity])).apply(acc_o[m]);
#pragma unroll
      for (int b = 0; b < kKeyBlocks; ++b) s[m][b] = block.exp_scores(s[m], b, smem.scales[parity]);
    }
    if constexpr (kSoftmaxFirst) finish_values_and_start_keys();
    gemm_pv(acc_o, s, smem.v, first_channel);
  }
  static_assert(kWarps * sizeof(WideMma::Scratch) <= sizeof(smem.q));
  auto& scratch = reinterpret_cast<WideMma::Scratch*>(&smem.q)[warp_in_block()];
#pragma unroll
  for (int m = 0; m < kMTiles; ++m) {
    const Epilogue epilogue(Block{p, work, first_row_of_warp() + 16 * m, softmax[m]}, first_channel == 0);
    epilogue.store<kDtype, kOutBlocks>(acc_o[m], first_channel, kValueDim, p.output.out.dtype, scratch);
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
