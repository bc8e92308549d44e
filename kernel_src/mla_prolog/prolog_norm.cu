// What lies between the two GEMMs of the MLA prolog: the split-K reduction, both RMS norms, the quantisation of cq, and
// the key's RoPE and store to the cache. Even blocks take cq and odd ones the key, and a thread holds four channels of
// a token.
//
// With few tokens this is all latency, so a token costs one barrier, and no loaded value is used before the loads of
// the splits have been issued. With many, a block takes several tokens in turn, having prefetched them all into L2.
#include "generated/ops/mla_prolog/launch.cuh"
#include "generated/spec.cuh"
#include "tile/groups.cuh"
#include "tile/pages.cuh"

namespace rtc {

constexpr int kSplitsInFlight = 6;
static_assert(kWarps * kWarpValues >= kMaxQueryRank && kMaxKeyRank % kWarpValues == 0);

using Halves = Vector<u32, 2>;  // four bf16

RTC_FN Float4 widened(const Halves& x) { return decode({{x[0], x[0] >> 16, x[1], x[1] >> 16}}, Dtype::bf16); }
RTC_FN Float4 times(const Float4& x, const Float4& y) { return {{x[0] * y[0], x[1] * y[1], x[2] * y[2], x[3] * y[3]}}; }
RTC_FN Float4 times(const Float4& x, float y) { return times(x, Float4{{y, y, y, y}}); }

// A thread's four columns of the down projection, for the tokens of its block.
struct Columns {
  const PrologNormParams& p;
  int first, width;  // within cq, the latent or the rope part
  Range tokens;
  const char* data;

  RTC_FN Columns(const PrologNormParams& p, int part_start, int first, int width) : p(p), first(first), width(width) {
    const int begin = block_index() / 2 * p.block_tokens;
    tokens = {begin, min(begin + p.block_tokens, p.tokens)};
    data = p.down + 4 * (part_start + readable());
  }

  RTC_FN bool exist() const { return first < width; }
  RTC_FN int readable() const { return exist() ? first : 0; }  // which saves the loads a branch

  // The PDL wait. Before it, the thread's other inputs may only be prefetched: an earlier kernel may still be writing
  // them.
  RTC_FN void wait() const {
    pdl_wait();
#pragma unroll 1
    for (int token = tokens.begin + 1; token < tokens.end; ++token) prefetch<16>(data + u64(token) * p.token_stride);
  }

  RTC_FN Float4 sum(int token) const {
    const char* from = data + u64(token) * p.token_stride;
    if (p.splits == 1) return exist() ? read<Float4>(from) : Float4{};
    Float4 total = {};
#pragma unroll 1
    for (int left = exist() ? p.splits : 0; left > 0; left -= kSplitsInFlight) {
      Float4 splits[kSplitsInFlight] = {};
#pragma unroll
      for (int n = 0; n < kSplitsInFlight; ++n)
        if (n < left) splits[n] = read<Float4>(from + u64(n) * p.split_stride);
      from += u64(kSplitsInFlight) * p.split_stride;
#pragma unroll
      for (int n = 0; n < kSplitsInFlight; ++n)
#pragma unroll
        for (int i = 0; i < 4; ++i) total[i] += splits[n][i];
    }
    return total;
  }
};

// Each warp's sum of squares and amax. Tokens alternate between two of these, so each token needs only one barrier.
struct Totals {
  Vector<float, kWarps> squares, amaxes;

  // Every warp of the block must take part, for each token.
  static RTC_FN const Totals& reduce(int token, float squares = 0, float amax = 0) {
    Totals& totals = reinterpret_cast<Totals*>(shared_memory())[token & 1];
    if (lane() == 0) totals.squares[thread_index() / kLanes] = squares, totals.amaxes[thread_index() / kLanes] = amax;
    sync_block();
    return totals;
  }

  RTC_FN float inverse_rms(const RmsNorm& norm) const {
    const auto parts = squares;
    Float4 sum = {};
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum[warp % 4] += parts[warp];
    return fast_reciprocal(sqrtf(((sum[0] + sum[1]) + (sum[2] + sum[3])) * norm.inverse_width + norm.eps));
  }

  RTC_FN float amax() const { return warp_max(amaxes[lane() % kWarps], kWarps - 1); }
};
static_assert(2 * sizeof(Totals) <= kSharedBytes);

RTC_FN float warp_squares(const Float4& x) {
  return warp_sum((x[0] * x[0] + x[1] * x[1]) + (x[2] * x[2] + x[3] * x[3]));
}

RTC_FN Index slot_of(const Tensor& slots, int token) {
  return slots.data ? Index::load(at(slots, token), slots.dtype) : Index{u32(token)};
}

// `amax` is the token's largest magnitude, if it is to have one scale. Every lane of the warp must take part.
RTC_FN void store_cq(const CqResult& cq, int token, int width, int first, Float4 x, float amax) {
  const i64 index = i64(token) * width + first;
  if (cq.dtype == Dtype::bf16) {
    if (first < width) write(cq.values + 2 * index, narrowed<u16>(encode(x, Dtype::bf16)));
    return;
  }
  if (cq.scales) {
    const float scale = fitted_scale(amax, cq.largest);
    x = map<float>(x, [&](float value) { return value / scale; });
    if (first == 0) write(cq.scales + 4 * i64(token), scale);
  } else {
    x = decode(encode(x, Dtype::bf16), Dtype::bf16);
    const int exponent = max(exponent_of(warp_max(amax4(x), kMxGroupSize / 4 - 1)) - 8, -127);
    x = times(x, power_of_two(-exponent));  // below 2^9, as e4m3 is
    if (first < width && first % kMxGroupSize == 0) write(cq.exponents + index / kMxGroupSize, u8(exponent + 127));
  }
  if (first < width) write(cq.values + index, int8_or_e4m3(x, cq.dtype));
}

// RoPE. Two adjacent lanes hold four pairs. The even lane returns their channels of the result's first half, and the
// odd lane those of the second.
RTC_FN Float4 rotated(const Float4& own, const Float4& cos, const Float4& sin) {
  const Float4 other = map<float>(own, [](float value) { return shuffle(value, lane() ^ 1); });
  const bool is_odd = lane() % 2;
  const Float4 with_cos =
      is_odd ? Float4{{other[1], other[3], own[1], own[3]}} : Float4{{own[0], own[2], other[0], other[2]}};
  const Float4 with_sin =
      is_odd ? Float4{{other[0], other[2], own[0], own[2]}} : Float4{{-own[1], -own[3], -other[1], -other[3]}};
  Float4 y;
#pragma unroll
  for (int i = 0; i < 4; ++i) y[i] = with_cos[i] * cos[i] + with_sin[i] * sin[i];
  return y;
}

// Every lane of the warp must take part.
template <bool kIsRope>
RTC_FN void store_key(const PrologNormParams& p, const Index& slot, int first, Float4 x) {
  if (!slot.is_below(p.capacity)) return;
  const KeyPart& part = p.parts[kIsRope];
  const u32 page = slot.low / p.block_size, offset = slot.low % p.block_size, segment = first >> part.segment_bits;
  const Row to = row_of(part.cache, page, offset, segment, part.width);
  const int column = first - (segment << part.segment_bits);
  if (part.is_plain) {
    if (first < part.width) write(to.data + 2 * column, narrowed<u16>(encode(x, Dtype::bf16)));
    return;
  }
  const Row scales = row_of(part.scale, page, offset, 0, part.width);
  if (!kIsRope && p.grouping.channels) return store_grouped(to, scales, first, x, p.grouping);
  if (first >= part.width) return;
  const Float4 scale = load_scales(scales, part.scale.value, first);
#pragma unroll
  for (int i = 0; i < 4; ++i) x[i] = part.scaling == Scaling::divide ? x[i] / scale[i] : x[i] * scale[i];
  to.store(column, x);
}

RTC_FN void do_cq(const PrologNormParams& p, const Columns& own) {
  const RmsNorm& norm = p.norms[0];
  const char *const gammas = norm.gamma + 2 * own.readable(), *const smooths = p.smooth + 4 * own.readable();
  prefetch<8>(gammas);
  if (p.smooth) prefetch<16>(smooths);
  own.wait();
#pragma unroll 1
  for (int token = own.tokens.begin; token < own.tokens.end; ++token) {
    const Halves gamma = read<Halves>(gammas);
    const Float4 smooth = p.smooth ? read<Float4>(smooths) : Float4{{1, 1, 1, 1}}, x = own.sum(token);
    const Float4 y = times(times(x, widened(gamma)), times(smooth, norm.factor));
    const Totals& totals = Totals::reduce(token, warp_squares(x), p.cq.scales ? warp_max(amax4(y)) : 0);
    const float inverse_rms = totals.inverse_rms(norm);
    store_cq(p.cq, token, own.width, own.first, times(y, inverse_rms), p.cq.scales ? totals.amax() * inverse_rms : 0);
  }
}

RTC_FN void do_latent(const PrologNormParams& p, const Columns& own) {
  const RmsNorm& norm = p.norms[1];
  const char* const gammas = norm.gamma + 2 * own.readable();
  prefetch<8>(gammas);
  if (p.slots.data) prefetch<4>(at(p.slots, own.tokens.begin));
  own.wait();
#pragma unroll 1
  for (int token = own.tokens.begin; token < own.tokens.end; ++token) {
    const Index slot = slot_of(p.slots, token);
    const Halves gamma = read<Halves>(gammas);
    const Float4 x = own.sum(token);
    const float factor = norm.factor * Totals::reduce(token, warp_squares(x)).inverse_rms(norm);
    store_key<false>(p, slot, own.first, times(times(x, widened(gamma)), factor));
  }
}

RTC_FN void do_rope(const PrologNormParams& p, const Columns& own) {
  const int first = own.readable() / 8 * 4 + lane() % 2 * (own.width / 2);  // of the results
  const auto angles = [&](const Tensor& table, int token) { return at(table, token) + 2 * first; };
  prefetch<8>(angles(p.cos, own.tokens.begin));
  prefetch<8>(angles(p.sin, own.tokens.begin));
  own.wait();
#pragma unroll 1
  for (int token = own.tokens.begin; token < own.tokens.end; ++token) {
    const Index slot = slot_of(p.slots, token);
    const Halves cos = read<Halves>(angles(p.cos, token)), sin = read<Halves>(angles(p.sin, token));
    const Float4 x = own.sum(token);
    Totals::reduce(token);
    store_key<true>(p, slot, own.exist() ? first : own.width, rotated(x, widened(cos), widened(sin)));
  }
}

// Launch bounds of 1,024 threads hold a thread to 64 registers, which leaves room on the SM for the next GEMM.
RTC_KERNEL(prolog_norm, PrologNormParams, 1024 / kLanes) {
  pdl_launch_dependents();
  const bool is_key = block_index() % 2;
  const int warp_first = warp_in_block() * kWarpValues, q_rank = p.norms[0].width;
  const Columns own(p, is_key ? q_rank : 0, 4 * thread_index(), is_key ? p.norms[1].width : q_rank);
  if (warp_first < own.width) return is_key ? do_latent(p, own) : do_cq(p, own);
  if (is_key && warp_first == kMaxKeyRank)
    return do_rope(p, Columns(p, q_rank + own.width, 4 * lane(), p.parts[1].width));
#pragma unroll 1
  for (int token = own.tokens.begin; token < own.tokens.end; ++token) Totals::reduce(token);
}

}  // namespace rtc
