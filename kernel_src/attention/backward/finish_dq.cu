// Runs after the main kernel of the backward pass. A warp scales and rounds the dQ of 16 query tokens of one head.
#include "attention/backward/query_scratch.cuh"
#include "generated/spec.cuh"
#include "tile/row_store.cuh"

namespace rtc {

constexpr int kBlocksAtOnce = 4;
static_assert(kWarps * sizeof(WideMma::Scratch) <= kSharedBytes);

RTC_KERNEL(finish_dq, FinishDqParams, kWarps) {
  pdl_wait_and_launch_dependents();
  const WarpQueries queries(p.batch, p.scratch, warp_in_grid<kWarps>());
  if (queries.tokens() <= 0) return;
  RowStore rows;
#pragma unroll
  for (int c = 0; c < RowStore::kCols; ++c) {
    rows.to[c] = queries.in(p.batch, p.dq, WideMma::col(c));
    rows.factor[c] = p.scale;
    rows.exists[c] = WideMma::col(c) < queries.tokens();
  }

  const DqFragment* const fragments = ScratchBlock(p.scratch, queries.head, queries.block).dq();
  auto& exchange = reinterpret_cast<WideMma::Scratch*>(shared_memory())[warp_in_block()];
#pragma unroll 1
  for (u32 first = 0; first < p.scratch.channel_blocks; first += kBlocksAtOnce) {
    WideMma::C dq[kBlocksAtOnce];
#pragma unroll
    for (int b = 0; b < kBlocksAtOnce; ++b) dq[b] = fragments[min(first + b, p.scratch.channel_blocks - 1)].load();
    if (p.dq.dtype == Dtype::bf16)
      rows.store<Dtype::bf16, kBlocksAtOnce>(dq, 16 * first, p.head_dim, Dtype::bf16, exchange);
    else
      rows.store<Dtype::fp16, kBlocksAtOnce>(dq, 16 * first, p.head_dim, Dtype::fp16, exchange);
  }
}

}  // namespace rtc
