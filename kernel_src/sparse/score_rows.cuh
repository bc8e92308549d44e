// How the scoring kernels hand scores to top_keys.cu: as unsigned integers in the same order, in a row for each token.
#pragma once
#include "generated/ops/select_keys/launch.cuh"
#include "sparse/token_slice.cuh"

namespace rtc {

// No sortable score has this value. Anywhere in a row, it says that one of the token's pages is out of range.
constexpr u32 kBadPage = 0;

// -0 equals 0, and NaN is the highest, so that attention to the chosen keys shows it.
RTC_FN u32 to_sortable(float score) {
  const u32 bits = bit_cast<u32>(score);
  return score != score ? ~0u : score < 0 ? ~bits : bits | 0x80000000;
}

struct ScoreRow {
  char* first;

  RTC_FN ScoreRow(const ScoreRows& scores, int token) : first(at(scores.rows, token)) {}
  RTC_FN char* of_key(i64 key) const { return first + sizeof(u32) * key; }
};

RTC_FN SeqSlice describe_token(const ScoreRows& scores, int token) {
  return describe_token(scores.batch, scores.first_token + token);
}

}  // namespace rtc
