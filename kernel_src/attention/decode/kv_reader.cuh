// How a decode warp loads one head's keys and values into shared memory, tile by tile.
#pragma once
#include "attention/decode/range_cursor.cuh"
#include "tile/nvfp4.cuh"
#include "tile/transposed_tile.cuh"

namespace rtc {

template <Dtype kType, int kKeys, int kHeadDim, int kValueDim>
struct PlainKvStage {
  template <int kWidth> static constexpr int kSlabBytes = bytes_of(kType, kWidth) > 64 ? 128 : 64;
  using K = SharedTile<kType, kKeys, kHeadDim, kSlabBytes<kHeadDim>>;
  using V = ValueTile<kType, kKeys, kValueDim, kSlabBytes<kValueDim>>;
  using KFill = typename K::template Fill<kKeys, kType, true>;
  using VFill = typename V::template Fill<kKeys, kType, true>;
  static constexpr float kUnit = 1;  // of the operands

  K k;
  V v;
  float k_scale[kKeys], v_scale[kKeys];  // filled only for per-token scales

  // How a warp turns the stage that it works on into matrix operands. It has one of these for all its stages.
  struct Operands {
    RTC_FN void prepare(const PlainKvStage&) {}

    // These call use(fragment, operand) for 16 keys.
    template <class Use>
    RTC_FN void for_each_k(const PlainKvStage& of, int row, Use use) const { for_each_fragment<false>(of.k, row, use); }
    template <class Use>
    RTC_FN void for_each_v(const PlainKvStage& of, int row, Use use) const { for_each_fragment<true>(of.v, row, use); }
  };
};

template <int kKeys, int kHeadDim, int kValueDim>
struct Nvfp4KvStage : PlainKvStage<Dtype::nvfp4, kKeys, kHeadDim, kValueDim> {
  static constexpr float kUnit = kNvfp4Unit;

  StoredScales<kKeys, kHeadDim> k_groups;
  StoredScales<kKeys, kValueDim> v_groups;

  struct GroupCopies {
    typename StoredScales<kKeys, kHeadDim>::Copies k;
    typename StoredScales<kKeys, kValueDim>::Copies v;
  };

  struct Operands {
    ScaleTile<kKeys, kHeadDim> k_groups;
    ScaleTile<kKeys, kValueDim> v_groups;

    // Both reads come first, since neither could move past a write.
    RTC_FN void prepare(const Nvfp4KvStage& stage) {
      const auto of_k = stage.k_groups.own_row();
      const auto of_v = stage.v_groups.own_row();
      k_groups.expand(of_k);
      v_groups.expand(of_v);
    }

    template <class Use>
    RTC_FN void for_each_k(const Nvfp4KvStage& of, int row, Use use) const {
      for_each_scaled_fragment<false>(of.k, k_groups, row, use);
    }
    template <class Use>
    RTC_FN void for_each_v(const Nvfp4KvStage& of, int row, Use use) const {
      for_each_scaled_fragment<true>(of.v, v_groups, row, use);
    }
  };
};

template <Dtype kType, int kKeys, int kHeadDim, int kValueDim>
using KvStage = typename Conditional<kType == Dtype::nvfp4, Nvfp4KvStage<kKeys, kHeadDim, kValueDim>,
                                     PlainKvStage<kType, kKeys, kHeadDim, kValueDim>>::Type;

struct NoValues {};
struct NoGroups { struct GroupCopies {}; };

// The `Cursor` says which keys each tile has. A `Stage` whose VFill is NoValues gets the keys alone.
//
// With kLoadsAhead, a tile's copies stay in registers while the warp works on the previous tile.
template <class Stage, class Cursor, bool kTokenScales, bool kLoadsAhead>
struct KvReader {
  static constexpr bool kHasValues = !__is_empty(typename Stage::VFill);
  static constexpr bool kHasGroups = Stage::K::kDtype == Dtype::nvfp4;
  static constexpr int kKeys = sizeof(Stage::k_scale) / sizeof(float);

  struct Copies {
    typename Stage::KFill k;
    typename Stage::VFill v;
    AsyncCopy<4> k_scale, v_scale;
    typename Conditional<kHasGroups, Stage, NoGroups>::Type::GroupCopies groups;
  };

  const PagedKv& cache;
  int head;
  Cursor cursor;
  Copies pending;  // with kLoadsAhead

  RTC_FN KvReader(const PagedKv& cache, int head, const Cursor& cursor) : cache(cache), head(head), cursor(cursor) {}

  // Prefetches the next tile into L2, and advances past it.
  RTC_FN void prefetch_tile() {
    if (cursor.slots.is_empty()) return;
    if (!cursor.is_bad_page() && lane() < kKeys) {
      prefetch<Stage::K::kRowBytes>(at(cache.k, cursor.entry.low, cursor.lane_offset(), head));
      prefetch<Stage::V::kRowBytes>(at(cache.v, cursor.entry.low, cursor.lane_offset(), head));
    }
    cursor.advance();
  }

  // Starts to copy the next tile, if there is one, and commits a group of copies in any case.
  RTC_FN void fetch(Stage& stage) {
    cursor.take_tile([&](u32 page, u32 offset, int count) {
      Copies at_once;
      Copies& copies = kLoadsAhead ? pending : at_once;
      copies.k.start(stage.k, 0, at(cache.k, page, offset, head), {0, count});
      if (!kLoadsAhead) copies.k.flush();
      if constexpr (kHasValues) copies.v.start(stage.v, 0, at(cache.v, page, offset, head), {0, count});
      if constexpr (kHasGroups) {
        copies.groups.k.start(stage.k_groups, at(cache.k_groups, page, offset, head));
        copies.groups.v.start(stage.v_groups, at(cache.v_groups, page, offset, head));
      }
      if constexpr (kTokenScales) {
        start_scale(copies.k_scale, stage.k_scale, cache.k_token_scale, page, offset);
        if constexpr (kHasValues) start_scale(copies.v_scale, stage.v_scale, cache.v_token_scale, page, offset);
      }
      if (!kLoadsAhead) flush_values_and_scales(copies);
    });
    commit_copies();
  }

  // Returns when this lane's part of the oldest tile is in its stage.
  template <int kStages>
  RTC_FN void wait(Stage& stage) {
    wait_for_copies<kStages - 1>();
    if constexpr (kLoadsAhead) pending.k.flush(), flush_values_and_scales(pending), fetch(stage);
  }

  // Once the whole warp is done with a stage.
  RTC_FN void release(Stage& stage) {
    if constexpr (!kLoadsAhead) fetch(stage);
  }

  RTC_FN bool skips(const Tensor& scales) const { return !kTokenScales || !scales.data || lane() >= kKeys; }

  RTC_FN void start_scale(AsyncCopy<4>& copy, float* smem_scales, const Tensor& scales, u32 page, u32 offset) const {
    if (!skips(scales)) copy.start(smem_scales + lane(), at(scales, page, offset, head), true);
  }

  RTC_FN void flush_values_and_scales(const Copies& copies) const {
    if constexpr (kHasValues) copies.v.flush();
    if constexpr (kHasGroups) copies.groups.k.flush(), copies.groups.v.flush();
    if (!skips(cache.k_token_scale)) copies.k_scale.flush();
    if (kHasValues && !skips(cache.v_token_scale)) copies.v_scale.flush();
  }
};

}  // namespace rtc
