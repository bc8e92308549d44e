// Sparse kernels take one query token at a time. They number the tokens of all sequences together.
#pragma once
#include "attention/seq_slice.cuh"

namespace rtc {

// Where a token lies in an array [q_rows, q_len, ...].
struct TokenPlace {
  int row, index;

  RTC_FN TokenPlace(const BatchParams& batch, u32 token) : row(token / batch.q_len), index(token % batch.q_len) {}
};

// Its q_row is the token's number.
RTC_FN SeqSlice describe_token(const BatchParams& batch, int token) {
  if (batch.packing != Packing::batched) return describe_slice(batch, token);
  const TokenPlace place(batch, token);
  return describe_tokens(batch, place.row, token, batch.q_len, {place.index, place.index + 1});
}

}  // namespace rtc
