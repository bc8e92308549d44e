// A tree mask: the query tokens are the nodes of a tree and also the last keys, and a node's position is its depth.
#pragma once
#include "attention/seq_slice.cuh"

namespace rtc {

struct Tree {
  const Tensor& mask;
  const Task& task;

  RTC_FN bool exists() const { return mask.data; }
  RTC_FN bool is_node(int key) const { return key >= task.position && key < task.length; }
  RTC_FN bool allows(int token, int node) const { return read<u8>(at(mask, task.sequence, token, node)); }

  // The number of other nodes that a token sees, or with no tree the number of tokens before it.
  RTC_FN int depth(int token) const {
    if (!exists()) return token;
    int seen = 0;
#pragma unroll 1
    for (int node = 0; node < task.tokens; ++node) seen += allows(token, node);
    return max(seen - 1, 0);
  }

  // How far a key's position lies before its index.
  RTC_FN int lag(int key) const {
    const int node = key - task.position;
    return exists() && is_node(key) ? node - depth(node) : 0;
  }
};

}  // namespace rtc
