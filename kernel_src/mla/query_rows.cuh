// The softmax and the epilogue for 16 query rows of an MLA split, which one warp holds as the columns of `WideMma`.
#pragma once
#include "attention/output.cuh"
#include "attention/epilogue.cuh"
#include "attention/scores.cuh"
#include "attention/softmax.cuh"
#include "mla/tile_iterator.cuh"

namespace rtc {

constexpr int kKeyBlocks = kTileKeys / 16;
constexpr int kCols = WideMma::kLaneCols;
using Factors = Vector<float, kCols>;

// Where a split's rows go: to the output, or to its slot of the partial results.
struct Destination {
  const MlaParams& p;
  const Split& split;
  bool is_final = split.slot < 0;
  const Tensor &out = is_final ? p.output.out : p.partial_out, &lse = is_final ? p.output.lse : p.partial_lse;
  LseForm lse_form = is_final ? p.output.lse_form : LseForm::max_and_sum;

  RTC_FN Destination(const MlaParams& p, const Split& split) : p(p), split(split) {}

  RTC_FN char* of(const Tensor& t, const QueryRow& query) const {
    return at(t, is_final ? split.slice.q_row : split.slot, query.token, query.head);
  }

  RTC_FN Epilogue epilogue(const HeadTile& head_tile, int first_row, const Factors& factors) const {
    Epilogue epilogue;
#pragma unroll
    for (int c = 0; c < kCols; ++c) {
      epilogue.to[c] = of(out, QueryRow(p, head_tile, first_row + WideMma::col(c)));
      epilogue.factor[c] = factors[c];
      epilogue.exists[c] = first_row + WideMma::col(c) < split.rows;
    }
    return epilogue;
  }
};

// The warp has the scores of kBlocks times 16 keys of a tile, and the rest of its Team has any others.
template <Dtype kProbType, int kBlocks, class Team = WarpTeam<WideMma>>
struct QueryRows {
  using Scores = WideMma::C[kBlocks];
  using ScoreTile = TileScores<WideMma, 16 * kBlocks, const QueryRows&, kHasScoreMods>;

  const MlaParams& p;
  const HeadTile& head_tile;
  const Split& split;
  int first_row;
  Range unmasked = split.unmasked;  // a copy, so that it stays in registers
  OnlineSoftmax<WideMma, kProbType, 4, Team> softmax;
  Factors scale;      // from scores to logits, which are in log2 units unless there are score mods
  Factors max_logit;  // the exact maximum, which sparse attention can return

  RTC_FN QueryRows(const MlaParams& p, const HeadTile& head_tile, const Split& split, int first_row, Team team = {})
      : p(p), head_tile(head_tile), split(split), first_row(first_row), softmax(team) {
    const SeqSlice& slice = split.slice;
#pragma unroll
    for (int c = 0; c < kCols; ++c) {
      const QueryRow query = query_of(c);
      float qk_scale = load_scale(p.k_scale, slice.sequence, head_tile.kv_head);
      if (!p.scales_query_parts)
        qk_scale *= load_scale(p.q[0].scale, slice.sequence, head_tile.kv_head) *
                    load_scale(p.q[0].token_scale, slice.q_row, query.token, query.head);
      scale[c] = p.scoring.scale * (kHasScoreMods ? 1 : kLog2E) * qk_scale;
      max_logit[c] = -kInf;
      if (!exists(c)) softmax.ignore(c);
    }
  }

  RTC_FN bool exists(int c) const { return first_row + WideMma::col(c) < split.rows; }
  RTC_FN QueryRow query_of(int c) const { return {p, head_tile, min(first_row + WideMma::col(c), split.rows - 1)}; }

  RTC_FN Query operator[](int c) const {
    const auto [token, head] = query_of(c);
    const Tree tree = {p.scoring.tree_mask, split.slice};
    return {token, head, split.slice.position + (kHasScoreMods ? tree.depth(token) : token), true};
  }

  static RTC_FN Factors ones() { return map<float>(Factors{}, [](float) { return 1.0f; }); }
  RTC_FN Factors log2_scale() const {
    return map<float>(scale, [](float x) { return kHasScoreMods ? x * kLog2E : x; });
  }

  // Turns scores into logits in log2 units.
  RTC_FN void apply_mods_and_mask(Scores& s, int first_key) const {
    const SeqSlice& slice = split.slice;
    const ScoreTile scores = {s, p.batch, p.scoring, slice, *this, first_key};
    update(s, [&](float x, int c, int) { return x * scale[c]; });
    if (kHasScoreMods && !split.keys.is_empty()) {
      scores.apply_alibi_and_softcap();
      if (p.scoring.bias.data) scores.add_bias();
      scores.to_log2_units();
    }
    scores.mask_invisible(split.keys.is_empty() ? 0 : slice.length);
  }

  // Turns Q K^T into probabilities, and returns the rescale for the accumulators. It calls keep(block, probs), perhaps
  // twice per block, and returns when the whole team has done so.
  // With kTriedPlain it does not repeat `try_exp_plain_scores`, which has failed, or would on a split's first tile.
  template <bool kTriedPlain = false, class Keep>
  RTC_FN Rescale<WideMma> exp_scores(Scores& s, int first_key, u32 invalid_keys, Keep keep) {
    Factors pending_scale = log2_scale();
    const auto apply_pending_scale = [&] {
      update(s, [&](float x, int c, int) { return x * pending_scale[c]; });
      pending_scale = ones();
    };
    const auto fold_max = [&](float (&tile_max)[kCols]) {
      update(s, [&](float x, int c, int) { return tile_max[c] = fmaxf(tile_max[c], x), x; });
    };
    if (!unmasked.covers(first_key, 16 * kBlocks)) apply_mods_and_mask(s, first_key), pending_scale = ones();
    if (kSparse && (invalid_keys || p.max_logits.data)) {
      apply_pending_scale();
      if (invalid_keys) update(s, [&](float x, int, int row) { return invalid_keys >> row & 1 ? -kInf : x; });
      fold_max(max_logit.v);
    }
    if (!(kTriedPlain && is_plain(first_key, invalid_keys)) && try_skip_rescale(s, pending_scale, keep)) return {false};

    apply_pending_scale();
    float tile_max[kCols];
    for (float& lowest : tile_max) lowest = -kInf;
    fold_max(tile_max);
    const Rescale<WideMma> rescale = softmax.update_max(tile_max, 0);
    exp_tile(s, ones(), keep);
    softmax.team.sync();
    return rescale;
  }

  // The same for a plain tile that needs no rescale, which is the usual one. It returns false for any other.
  template <class Keep>
  RTC_FN bool try_exp_plain_scores(const Scores& s, int first_key, u32 invalid_keys, Keep keep) {
    return is_plain(first_key, invalid_keys) && try_skip_rescale(s, log2_scale(), keep);
  }

  // A plain tile has no mask, and its exact maximum is not wanted. & and | save the branches of && and ||.
  RTC_FN bool is_plain(int first_key, u32 invalid_keys) const {
    const bool needs_logits = kSparse && (invalid_keys != 0) | (p.max_logits.data != nullptr);
    return unmasked.covers(first_key, 16 * kBlocks) & !needs_logits;
  }

  template <class Keep>
  RTC_FN bool try_skip_rescale(const Scores& s, const Factors& pending_scale, Keep keep) {
    return softmax.try_skip_rescale([&] { exp_tile(s, pending_scale, keep); });
  }

  template <class Keep>
  RTC_FN void exp_tile(const Scores& s, const Factors& pending_scale, Keep keep) {
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      WideMma::C block[1] = {s[b]};
      update(block, [&](float x, int c, int) { return softmax.exp_score(x, c, pending_scale[c]); });
      keep(b, WideMma::to_b<kProbType>(block[0]));
    }
  }

  // Returns the factors that normalise the accumulators. Of the warps that have these rows, one stores their LSE.
  RTC_FN Factors finish(bool stores_lse) const {
    const SeqSlice& slice = split.slice;
    const float v_scale = load_scale(p.k_scale, slice.sequence, head_tile.kv_head);
    const Destination to(p, split);
    Factors factors;
#pragma unroll
    for (int c = 0; c < kCols; ++c) {
      const Denominator total = softmax.finish(c);
      const float largest = kSparse ? to_natural_units(softmax.team.max(max_logit[c], c)) : 0;
      const QueryRow query = query_of(c);
      State state = {{{total.is_empty() ? 0.0f : total.inverse_sum() * v_scale}}, total};
      if (slice.faulty) state = State::faulty();
      if (to.is_final) state = finalize(p.output, query.head, state);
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
