// Sixteen query rows of an MLA piece, held by one warp as the columns of `WideMma`: from dot products to
// weights, and at the end to the factors of the result and its place in memory.
#pragma once
#include "attention/merge.cuh"
#include "attention/epilogue.cuh"
#include "attention/scores.cuh"
#include "attention/softmax.cuh"
#include "mla/tile_iterator.cuh"

namespace rtc {

constexpr int kKeyBlocks = kTileKeys / 16;
constexpr int kCols = WideMma::kLaneCols;
using Factors = Vector<float, kCols>;

// Where a piece's rows go: to the result, or to its slot of the partial ones.
struct Destination {
  const Mla& p;
  const Piece& piece;
  bool is_final = piece.slot < 0;
  const Tensor &out = is_final ? p.output.out : p.partial_out, &lse = is_final ? p.output.lse : p.partial_lse;
  LseForm lse_form = is_final ? p.output.lse_form : LseForm::max_and_sum;

  RTC_FN Destination(const Mla& p, const Piece& piece) : p(p), piece(piece) {}

  RTC_FN char* of(const Tensor& t, const QueryRow& query) const {
    return at(t, is_final ? piece.task.q_row : piece.slot, query.token, query.head);
  }

  RTC_FN ResultRows rows(const Column& column, int first_row, const Factors& factors) const {
    ResultRows rows;
#pragma unroll
    for (int c = 0; c < kCols; ++c) {
      rows.to[c] = of(out, QueryRow(p, column, first_row + WideMma::col(c)));
      rows.factor[c] = factors[c];
      rows.exists[c] = first_row + WideMma::col(c) < piece.rows;
    }
    return rows;
  }
};

// The warp scores kBlocks times 16 keys of a tile, and the rest of its Team any others.
template <Dtype kWeightType, int kBlocks, class Team = WarpTeam<WideMma>>
struct QueryRows {
  using Scores = WideMma::C[kBlocks];
  using Rules = TileScores<WideMma, 16 * kBlocks, const QueryRows&, kExtras>;

  const Mla& p;
  const Column& column;
  const Piece& piece;
  int first_row;
  Range clear = piece.clear;  // a copy, so that it stays in registers
  OnlineSoftmax<WideMma, kWeightType, 4, Team> softmax;
  Factors dot_scale, top;  // `top` is the largest logit, for sparse attention

  RTC_FN QueryRows(const Mla& p, const Column& column, const Piece& piece, int first_row, Team team = {})
      : p(p), column(column), piece(piece), first_row(first_row), softmax(team) {
    const Task& task = piece.task;
#pragma unroll
    for (int c = 0; c < kCols; ++c) {
      const QueryRow query = query_of(c);
      dot_scale[c] = load_scale(p.k_scale, task.sequence, column.kv_head);
      if (!p.scales_query_parts)
        dot_scale[c] *= load_scale(p.q[0].scale, task.sequence, column.kv_head) *
                        load_scale(p.q[0].token_scale, task.q_row, query.token, query.head);
      top[c] = -kInf;
      if (!exists(c)) softmax.ignore(c);
    }
  }

  RTC_FN bool exists(int c) const { return first_row + WideMma::col(c) < piece.rows; }
  RTC_FN QueryRow query_of(int c) const { return {p, column, min(first_row + WideMma::col(c), piece.rows - 1)}; }

  RTC_FN Query operator[](int c) const {
    const auto [token, head] = query_of(c);
    const Tree tree = {p.scoring.tree_mask, piece.task};
    return {token, head, piece.task.position + (kExtras ? tree.depth(token) : token), true};
  }

  // Returns what the scores must still be multiplied by, to be logits.
  RTC_FN Factors apply_rules(Scores& s, int first_key) const {
    Factors unit;
    const bool is_clear = clear.covers(first_key, 16 * kBlocks);
#pragma unroll
    for (int c = 0; c < kCols; ++c) unit[c] = is_clear ? p.scoring.scale * kLog2E * dot_scale[c] : 1;
    if (is_clear) return unit;

    const Task& task = piece.task;
    const Rules rules = {s, p.batch, p.scoring, task, *this, first_key};
    update(s, [&](float x, int c, int) { return x * (p.scoring.scale * (kExtras ? 1 : kLog2E) * dot_scale[c]); });
    if (kExtras && !piece.keys.is_empty()) {
      rules.apply_slopes_and_cap();
      if (p.scoring.bias.data) rules.add_bias();
      rules.to_log2_units();
    }
    rules.hide_invisible(piece.keys.is_empty() ? 0 : task.length);
    return unit;
  }

  // Turns dot products into weights, and returns what the sums so far must be multiplied by. It calls
  // keep(block, weights), perhaps twice for a block, and returns when the whole team has done so.
  template <class Keep>
  RTC_FN Rescale<WideMma> weigh(Scores& s, int first_key, u32 unlisted, Keep keep) {
    Factors unit = apply_rules(s, first_key);
    const auto apply_unit = [&] {
      update(s, [&](float x, int c, int) { return x * unit[c]; });
      for (float& one : unit.v) one = 1;
    };
    const auto raise = [&](float (&peak)[kCols]) {
      update(s, [&](float x, int c, int) { return peak[c] = fmaxf(peak[c], x), x; });
    };
    const auto weigh_tile = [&] {
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) {
        WideMma::C block[1] = {s[b]};
        update(block, [&](float x, int c, int) { return softmax.weigh(x, c, unit[c]); });
        keep(b, WideMma::to_b<kWeightType>(block[0]));
      }
    };
    if (kSparse && (unlisted || p.max_logits.data)) {
      apply_unit();
      if (unlisted) update(s, [&](float x, int, int row) { return unlisted >> row & 1 ? -kInf : x; });
      raise(top.v);
    }
    if (softmax.try_without_preparing(weigh_tile, [](int) { return false; })) return {false};

    apply_unit();
    float peak[kCols];
    for (float& lowest : peak) lowest = -kInf;
    raise(peak);
    const Rescale<WideMma> rescale = softmax.prepare(peak, 0);
    weigh_tile();
    softmax.team.meet();
    return rescale;
  }

  // Returns what the sums must be multiplied by in the end. One warp that has these rows stores their LSE.
  RTC_FN Factors finish(bool stores_lse) const {
    const Task& task = piece.task;
    const float v_scale = load_scale(p.k_scale, task.sequence, column.kv_head);
    const Destination to(p, piece);
    Factors factors;
#pragma unroll
    for (int c = 0; c < kCols; ++c) {
      const Denominator total = softmax.finish(c);
      const float largest = kSparse ? to_natural_units(softmax.team.max(top[c], c)) : 0;
      const QueryRow query = query_of(c);
      State state = {{{total.is_empty() ? 0.0f : total.inverse_sum() * v_scale}}, total};
      if (task.faulty) state = State::faulty();
      if (to.is_final) state = finished(p.output, query.head, state);
      if (stores_lse && exists(c) && WideMma::row(0) == 0) {
        if (to.lse.data) store_lse(to.of(to.lse, query), to.lse_form, state.denominator);
        if (kSparse && p.max_logits.data) write(to.of(p.max_logits, query), largest);
      }
      factors[c] = state.out[0];
    }
    return factors;
  }
};

}  // namespace rtc
