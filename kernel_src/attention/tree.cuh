// A tree mask, for speculative decoding. The query tokens are the nodes of a tree and also the last keys, and a node's
// position is its depth.
#pragma once
#include "attention/seq_slice.cuh"

namespace rtc {

struct Tree {
  const Tensor& mask;
  const SeqSlice& slice;

  RTC_FN bool exists() const { return mask.data; }
  RTC_FN bool is_node(int key) const { return key >= slice.position && key < slice.length; }
  RTC_FN bool allows(int token, int node) const { return read<u8>(at(mask, slice.sequence, token, node)); }

  // The number of other nodes that a token sees, or with no tree the number of tokens before it.
  RTC_FN int depth(int token) const {
    if (!exists()) return token;
    int seen = 0;
#pragma unroll 1
    for (int node = 0; node < slice.tokens; ++node) seen += allows(token, node);
    return max(seen - 1, 0);
  }

  // A key's index minus its position, which differ only for the nodes of the tree.
  RTC_FN int lag(int key) const {
    const int node = key - slice.position;
    return exists() && is_node(key) ? node - depth(node) : 0;
  }
};

}  // namespace rtc
