// From a raw dot product to a logit in units of log2, or to -inf for a hidden key.
#pragma once
#include "attention/task.cuh"

namespace rtc {

// A bias that masks with the most negative float must stay finite.
RTC_FN float in_log2_units(float s) { return fabsf(s) < kInf ? clamp(s, -2e38f, 2e38f) * kLog2E : s; }

// A per-token V scale goes into the weight. Its exponent also goes into the softmax's reference,
// which keeps the largest scaled weight near 1, and so within fp16, however small the scales are.
RTC_FN int value_exponent(float v_scale) { return clamp(exponent_of(v_scale), -60, 60); }

RTC_FN bool tree_allows(const Scoring& scoring, int sequence, int query, int node) {
  return read<u8>(at(scoring.tree_mask, sequence, query, node));
}

// A node's depth is the number of other nodes that it sees.
RTC_FN int tree_depth(const Scoring& scoring, int sequence, int node, int nodes) {
  int seen = 0;
#pragma unroll 1
  for (int other = 0; other < nodes; ++other) seen += tree_allows(scoring, sequence, node, other);
  return max(seen - 1, 0);
}

// kExtras adds ALiBi, softcap, bias, dense masks and tree masks, each of which the parameters may leave off.
template <bool kExtras>
struct Key {
  int index, position;
  int node = -1;  // in the tree, if it is one of the tree's

  RTC_FN Key(const Batch& batch, const Scoring& scoring, const Task& task, int index)
      : index(index), position(index) {
    if (kExtras && scoring.tree_mask.data && index >= task.position && index < task.length) {
      node = index - task.position;
      position = task.position + tree_depth(scoring, task.sequence, node, batch.q_len);
    }
  }
};

// The rule for one head of one query token.
template <bool kExtras>
struct ScoreRule {
  float scale = 0;
  Range visible = {0, 0};  // as constructed, a padding row that sees nothing
  int query = 0, head = 0, position = 0;
  float slope = 0;
  const char *bias_row = nullptr, *mask_row = nullptr;

  RTC_FN void set(const Batch& batch, const Scoring& scoring, const Task& task, int token, int head, float factor) {
    scale = scoring.scale * factor * (kExtras ? 1.0f : kLog2E);
    query = token, this->head = head;
    const bool in_tree = kExtras && scoring.tree_mask.data;
    position = task.position + (in_tree ? tree_depth(scoring, task.sequence, query, batch.q_len) : query);
    visible = visible_from(batch, position, task.length);
    if (kExtras && scoring.slopes.data) slope = load_float(at(scoring.slopes, head), scoring.slopes.dtype);
    if (kExtras && scoring.bias.data) bias_row = at(scoring.bias, task.sequence, head, query);
    if (kExtras && scoring.mask.data) mask_row = at(scoring.mask, task.sequence, head, query);
  }

  struct Unchanged {
    RTC_FN float operator()(float score) const { return score; }
  };

  template <class Change = Unchanged>
  RTC_FN float logit(const Scoring& scoring, const Task& task, const Key<kExtras>& key, float dot,
                     Change change = {}) const {
    bool is_visible = visible.contains(key.position);
    float s = dot * scale;
    if constexpr (kExtras) {
      if (is_visible && key.node >= 0) is_visible = tree_allows(scoring, task.sequence, query, key.node);
      if (is_visible && mask_row) is_visible = read<u8>(mask_row + key.index * scoring.mask.stride[3]);
      s -= slope * fabsf(float(position - key.position));
      if (scoring.softcap > 0) s = scoring.softcap * tanhf(s * scoring.inverse_softcap);
      s = change(s);
      if (is_visible && bias_row) s += load_float(bias_row + key.index * scoring.bias.stride[3], scoring.bias.dtype);
      s = in_log2_units(s);
    }
    return is_visible ? s : -kInf;
  }
};

}  // namespace rtc
