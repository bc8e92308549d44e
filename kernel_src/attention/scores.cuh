// Score modifications and masks, for every attention kernel. Each is one loop over a tile, behind one warp-uniform
// branch.
#pragma once
#include "attention/apply_variant.cuh"
#include "attention/denominator.cuh"
#include "attention/softcap.cuh"
#include "attention/tree.cuh"
#include "tile/key_offset.cuh"

namespace rtc {

// A per-token V scale is multiplied into the probability. Its exponent also goes into the softmax's row max, which
// keeps the largest scaled probability near 1, and so within fp16, however small the scales are.
RTC_FN int value_exponent(float v_scale) { return clamp(exponent_of(v_scale), -60, 60); }

// Whether `apply_alibi_and_softcap` has anything to do. Kernels take a shorter path if not.
RTC_FN bool has_alibi_or_softcap(const Scoring& scoring) { return scoring.slopes.data || scoring.softcap > 0; }

// The query in one MMA column. A column that does not attend names a query that does, so that loads stay in bounds.
struct Query {
  int token, head, position;
  bool attends;
};

// The scores of kKeys keys from `first_key` on. queries[c] is the `Query` in the lane's column c.
template <class Layout, int kKeys, class Queries, bool kTrees = false>
struct TileScores {
  static constexpr int kCols = Layout::kLaneCols;
  // Of every 16 keys a lane has kLaneRows, in runs of kAdjacentRows that start kPeriod keys apart.
  static constexpr int kLaneRows = Layout::kValues / kCols;
  static constexpr u32 kAdjacentRows = Layout::kAdjacentRows, kPeriod = 16 * kAdjacentRows / kLaneRows;
  static_assert(kKeys <= (kTrees ? kLanes : 128));

  typename Layout::C (&s)[kKeys / 16];
  const BatchParams& batch;
  const Scoring& scoring;
  const SeqSlice& slice;
  Queries queries;
  int first_key;
  int lane_lag = kTrees ? tree().lag(first_key + lane()) : 0;

  RTC_FN Tree tree() const { return {scoring.tree_mask, slice}; }
  RTC_FN int lag(int row) const { return kTrees ? shuffle(lane_lag, row) : 0; }

  template <class Change>
  RTC_FN void update(Change change) const { rtc::update<Layout>(s, change); }

  template <class Of>
  RTC_FN auto per_query(Of of) const {
    Vector<decltype(of(Query{})), kCols> values;
#pragma unroll
    for (int c = 0; c < kCols; ++c) values[c] = of(queries[c]);
    return values;
  }

  // Calls change(score, address) with the element of a [sequence, head, token, key] array.
  template <class Change>
  RTC_FN void update_from(const Tensor& dense, Change change) const {
    const auto rows = per_query([&](const Query& query) { return at(dense, slice.sequence, query.head, query.token); });
    const int last = slice.length - 1;
    update([&](float x, int c, int row) {
      return change(x, rows[c] + clamp(first_key + row, 0, last) * dense.stride[3]);
    });
  }

  // Completes the scaled scores of keys that are stored less an offset. `unit` converts from natural units.
  RTC_FN void add_key_offsets(const Tensor& offset_scores, const float* k_scales, float unit = 1) const {
    if (!offset_scores.data) return;
    const auto of_offset =
        per_query([&](const Query& q) { return read<float>(at(offset_scores, slice.q_row, q.token, q.head)) * unit; });
    update([&](float x, int c, int row) { return fmaf(offset_multiple(k_scales[row]), of_offset[c], x); });
  }

  // The modifications and masks follow in the order in which they apply. All but mask_invisible need scaled scores, and
  // a slice that has keys.
  RTC_FN void apply_alibi_and_softcap() const {
    if (scoring.slopes.data) apply_alibi(load_slopes());
    if (scoring.softcap > 0) apply_softcap<Layout>(s, scoring.softcap, scoring.inverse_softcap);
  }

  RTC_FN Vector<float, kCols> load_slopes() const {
    const Tensor& slopes = scoring.slopes;
    return per_query([&](const Query& q) { return load_float(at(slopes, slice.sequence, q.head), slopes.dtype); });
  }

  RTC_FN void apply_alibi(const Vector<float, kCols>& slope) const {
    const int first_row = Layout::row(0);
    const auto distance = per_query([&](const Query& q) { return float(q.position - first_key - first_row); });
    update([&](float x, int c, int row) { return x - slope[c] * fabsf(distance[c] - (row - first_row - lag(row))); });
  }

  // `values` is a copy. Otherwise an expression with branches recomputes a parameter's inverse for every score.
  RTC_FN void apply_variant(const VariantValues values) const {
    const auto heads = per_query([](const Query& query) { return query.head; });
    const auto positions = per_query([](const Query& query) { return query.position; });
    const int sequence = slice.sequence;
#pragma unroll
    for (int b = 0; b < kKeys / 16; ++b) {
      const auto operands_of = [&](int i) {
        const int c = Layout::lane_col(i), row = 16 * b + Layout::row(i);
        return variant::Operands{s[b].v[i], heads[c], positions[c], first_key + row - lag(row)};
      };
      variant::apply_to_each<Layout::kValues>(values, sequence, operands_of,
                                              [&](int i, variant::Result result) { s[b].v[i] = result.logit(); });
    }
  }

  RTC_FN void add_bias() const {
    with_float_type(scoring.bias.dtype, [&](Dtype type) {
      update_from(scoring.bias, [&](float x, const char* at) { return x + load_float(at, type); });
    });
  }

  RTC_FN void to_log2_units() const {
    update([](float x, int, int) { return rtc::to_log2_units(x); });
  }

  RTC_FN void apply_dense_mask() const {
    if (scoring.mask.data) update_from(scoring.mask, [](float x, const char* at) { return read<u8>(at) ? x : -kInf; });
  }

  // Masks the keys from `length` on, and those outside a query's window, chunk or branch of the tree. Without kTrees,
  // kPlainTrees still applies a tree mask, but no other rule may then depend on the depths of its nodes.
  // With `only_by_length`, the caller knows that every query sees all the tile's other keys.
  template <bool kPlainTrees = false>
  RTC_FN void mask_invisible(int length, bool only_by_length = false) const {
    if (kTrees && tree().exists() && first_key + kKeys > slice.position) return mask_by_tree(length);
    Vector<u32, kCols> visible;
    if (only_by_length) {
      visible = per_query([&](const Query&) { return keys_before(length); });
    } else {
      visible = per_query([&](const Query& query) {
        const Range seen = visible_keys(batch, query.position, length);
        const u32 bits = query.attends ? keys_before(max(seen.end, 0)) & ~keys_before(max(seen.begin, 0)) : 0;
        return kPlainTrees && tree().exists() && length > 0 ? bits & keys_in_branch(query.token) : bits;
      });
    }
#pragma unroll
    for (int c = 0; c < kCols; ++c)
#pragma unroll
      for (int b = 0; b < kKeys / 16; ++b)
#pragma unroll
        for (int i = 0; i < Layout::kValues; ++i)
          if (Layout::lane_col(i) == c && !(visible[c] >> row_bit<Layout>(b, i) & 1)) s[b].v[i] = -kInf;
  }

  // A bit for each of the lane's keys that comes before the tree, or that the token's row of the tree mask allows.
  RTC_FN u32 keys_in_branch(int token) const {
    const int first_node = first_key + Layout::row(0) - (slice.length - batch.q_len);
    u32 bits = 0;
#pragma unroll 2
    for (u32 bit = 0; bit < kKeys / 16 * kLaneRows; ++bit) {
      const int node = first_node + bit / kAdjacentRows * kPeriod + bit % kAdjacentRows;
      bits |= u32((node < 0) | tree().allows(token, clamp(node, 0, batch.q_len - 1))) << bit;
    }
    return bits;
  }

  // A bit for each of the lane's keys that comes before `key`.
  RTC_FN u32 keys_before(int key) const { return rows_before<Layout, kKeys>(key - first_key); }

  RTC_FN void mask_by_tree(int length) const {
    const auto seen = per_query([&](const Query& query) {
      return visible_keys(batch, query.position, query.attends ? length : 0);
    });
    const auto tokens = per_query([](const Query& query) { return query.token; });
    update([&](float x, int c, int row) {
      const int key = first_key + row;
      const bool is_near = seen[c].contains(key - lag(row));
      return is_near && (!tree().is_node(key) || tree().allows(tokens[c], key - slice.position)) ? x : -kInf;
    });
  }
};

}  // namespace rtc
