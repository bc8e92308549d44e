// How an MLA block starts.
#pragma once
#include "mla/stream.cuh"

namespace rtc {

constexpr int kPrefetchKeys = kPrefetch / (kKeyWidth * size_of(kKvDtype));  // about what arrives while a block starts

// One warp asks L2 for the first keys of the share.
RTC_FN void prefetch_start(const Mla& p, PieceRing& pieces) {
  if (!pieces[0].exists() || pieces.column.first_row > 0) return;
  Stream stream = {p, pieces};
  stream.open_run(pieces[0].keys.begin);
#pragma unroll 4
  for (int row = lane(); row < kPrefetchKeys; row += kLanes) {
    const Place place = stream.place_of(stream.look_up(row), row);
    if (!place.exists) continue;
    const auto in = [&](const Tensor& t) { return at(t, place.page, place.offset, stream.kv_head); };
    prefetch<kLatentDim * size_of(kKvDtype)>(in(stream.pool().latent));
    if constexpr (kRopeDim > 0) prefetch<kRopeDim * size_of(kRopeDtype)>(in(stream.pool().rope));
  }
  sync_warp();
}

// Returns once the previous kernel has finished, and the block's first pieces are described. The first round is a
// guess, made while that kernel may still be writing the inputs. It only prefetches.
RTC_FN void open_share(const Mla& p, PieceRing& pieces) {
  const bool opens = warp_in_block() == 0;
#pragma unroll 1
  for (bool is_guess = kDependentLaunch && kPrefetch;; is_guess = false) {
    if (!is_guess) follow_previous_kernel();
    if (opens) pieces.open(p, is_guess ? 1 : kPiecesAhead, is_guess);
    if (!is_guess) break;
    if (opens && !kSparse) prefetch_start(p, pieces);
  }
  sync_block();
}

}  // namespace rtc
