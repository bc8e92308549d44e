// How the scoring kernels hand scores to top_keys.cu: as unsigned integers in the same order, in a row for each token.
#pragma once
#include "generated/ops/select_keys/launch.cuh"
#include "sparse/token_slice.cuh"

namespace rtc {

// No score has this rank. Anywhere in a row, it says that one of the token's pages is out of range.
constexpr u32 kBadPage = 0;

// -0 equals 0, and NaN ranks highest, so that attention to the chosen keys shows it.
RTC_FN u32 rank_of(float score) {
  const u32 bits = bit_cast<u32>(score);
  return score != score ? ~0u : score < 0 ? ~bits : bits | 0x80000000;
}

RTC_FN char* row_of_ranks(const ScoreRows& ranks, int token) { return at(ranks.rows, token); }

RTC_FN SeqSlice describe_token(const ScoreRows& ranks, int token) {
  return describe_token(ranks.batch, ranks.first_token + token);
}

}  // namespace rtc
