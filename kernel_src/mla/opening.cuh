// How an MLA block starts.
#pragma once
#include "mla/stream.cuh"

namespace rtc {

// One warp asks L2 for the first keys of the share: about what arrives while a block starts.
RTC_FN void prefetch_start(const Mla& p, PieceRing& pieces) {
  constexpr int kLatentBytes = kLatentDim * size_of(kKvDtype), kRopeBytes = kRopeDim * size_of(kRopeDtype);
  constexpr int kRounds = kPrefetch / (kLanes * (kLatentBytes + kRopeBytes)) + 1;
  if (!pieces[0].exists() || pieces.column.first_row > 0) return;
  Run run = {p};
  run.open(pieces[0], pieces.column, pieces[0].keys.begin);
  Entry entry = run.look_up(lane());
#pragma unroll 1
  for (u32 key = lane(), round = 0; round < kRounds; ++round, key += kLanes) {
    const Place place = run.place_of(key, entry, pieces[0].task);
    entry = run.look_up(key + kLanes);
    const auto in = [&](const Tensor& t) { return at(t, place.page, place.offset, pieces.column.kv_head); };
    const char *latent = in(run.pool().latent), *rope = in(run.pool().rope);
    if (!place.exists) continue;
    for (int byte = 0; byte < kLatentBytes; byte += 128) prefetch<16>(latent + byte);
    for (int byte = 0; byte < kRopeBytes; byte += 128) prefetch<16>(rope + byte);
  }
  sync_warp();
}

// Returns once the previous kernel has finished, and the block's first pieces are described. The first round is a
// guess, made while that kernel may still be writing the inputs. It only prefetches.
RTC_FN void open_share(const Mla& p, PieceRing& pieces) {
  const bool opens = warp_in_block() == 0;
#pragma unroll 1
  for (bool is_guess = kDependentLaunch && !kSparse && kPrefetch;; is_guess = false) {
    if (!is_guess) follow_previous_kernel();
    if (opens) pieces.open(p, is_guess ? 1 : kPiecesAhead, is_guess);
    if (!is_guess) break;
    if (opens) prefetch_start(p, pieces);
  }
  sync_block();
}

}  // namespace rtc
