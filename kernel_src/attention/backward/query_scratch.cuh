// What the backward pass keeps in scratch for each head and block of 16 query tokens: their statistics, and the fp32
// accumulator of their dQ. That is stored as the lanes hold it, so that every access is coalesced.
#pragma once
#include "attention/backward/sequence_tiles.cuh"

namespace rtc {

struct alignas(16) RowStats {
  float lse[16];    // in log2 units; +inf for a row that sees no key, which makes its probabilities 0
  float delta[16];  // <d_out, out> - d_lse
};

// Of 16 tokens and 16 channels.
struct DqFragment {
  using Floats = Vector<float, kAtomicFloats>;
  static constexpr int kParts = WideMma::kValues / kAtomicFloats;
  Floats parts[kParts][kLanes];

  RTC_FN void add(const WideMma::C& c) {
#pragma unroll
    for (int n = 0; n < kParts; ++n)
      atomic_add_floats(reinterpret_cast<char*>(&parts[n][lane()]), c.v + n * kAtomicFloats);
  }

  RTC_FN void store(const WideMma::C& c) {
#pragma unroll
    for (int n = 0; n < kParts; ++n) {
      Floats part;
#pragma unroll
      for (int i = 0; i < kAtomicFloats; ++i) part[i] = c.v[n * kAtomicFloats + i];
      parts[n][lane()] = part;
    }
  }

  RTC_FN WideMma::C load() const {
    WideMma::C c;
#pragma unroll
    for (int n = 0; n < kParts; ++n) {
      const Floats part = parts[n][lane()];
#pragma unroll
      for (int i = 0; i < kAtomicFloats; ++i) c.v[n * kAtomicFloats + i] = part[i];
    }
    return c;
  }
};

// The scratch from one block of one head on. A sequence's later blocks follow it.
struct ScratchBlock {
  const QueryScratch& scratch;
  u64 index;

  RTC_FN ScratchBlock(const QueryScratch& scratch, u32 head, u32 block)
      : scratch(scratch), index(u64(head) * scratch.blocks.count + block) {}

  RTC_FN RowStats* stats() const { return reinterpret_cast<RowStats*>(RTC_GLOBAL(scratch.stats)) + index; }
  RTC_FN float* lse_rests() const { return reinterpret_cast<float*>(RTC_GLOBAL(scratch.lse_rests)) + 16 * index; }
  RTC_FN DqFragment* dq() const {
    return reinterpret_cast<DqFragment*>(RTC_GLOBAL(scratch.dq)) + index * scratch.channel_blocks;
  }
};

// The block and head of one warp of the kernels that run before and after the main one.
struct WarpQueries {
  u32 head, block;
  SequenceTile tile;

  RTC_FN WarpQueries(const BatchParams& batch, const QueryScratch& scratch, u32 warp)
      : head(warp % scratch.heads), block(warp / scratch.heads), tile{} {
    if (block < scratch.blocks.count) tile = find_tile<16>(batch, scratch.blocks, batch.cu_seqlens_q, block);
  }

  RTC_FN int first_token() const { return 16 * tile.index; }
  RTC_FN int tokens() const { return min(tile.rows.size() - first_token(), 16); }

  RTC_FN char* in(const BatchParams& batch, const Tensor& t, int token) const {
    return at(t, batch.packing == Packing::batched ? tile.sequence : tile.rows.begin, first_token() + token, head);
  }
};

}  // namespace rtc
