// What lies between the products of the MLA prolog: both RMS norms, the quantisation of cq, and the key's way to
// the cache. Even blocks take cq and odd ones the key, and a thread holds four channels of a token.
//
// With few tokens this is all latency, so a token costs one barrier, and nothing that is loaded is touched before
// the splits have been asked for. With many, a block takes several in turn, having asked L2 for them all.
#include "generated/spec.cuh"
#include "tile/groups.cuh"
#include "tile/pages.cuh"

namespace rtc {

constexpr int kSplitsInFlight = 6;
static_assert(kWarps * kWarpValues >= kMaxQueryRank && kMaxKeyRank % kWarpValues == 0);

using Halves = Vector<u32, 2>;  // four bf16

RTC_FN Quad widened(const Halves& x) { return decode({{x[0], x[0] >> 16, x[1], x[1] >> 16}}, Dtype::bf16); }
RTC_FN Quad times(const Quad& x, const Quad& y) { return {{x[0] * y[0], x[1] * y[1], x[2] * y[2], x[3] * y[3]}}; }
RTC_FN Quad times(const Quad& x, float y) { return times(x, Quad{{y, y, y, y}}); }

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

  // Call it once whatever else the thread will load has been prefetched: an earlier kernel may still be writing that.
  RTC_FN void wait() const {
    wait_for_previous_kernel();
#pragma unroll 1
    for (int token = tokens.begin + 1; token < tokens.end; ++token) prefetch<16>(data + u64(token) * p.token_stride);
  }

  RTC_FN Quad sum(int token) const {
    const char* from = data + u64(token) * p.token_stride;
    if (p.splits == 1) return exist() ? read<Quad>(from) : Quad{};
    Quad total = {};
#pragma unroll 1
    for (int left = exist() ? p.splits : 0; left > 0; left -= kSplitsInFlight) {
      Quad splits[kSplitsInFlight] = {};
#pragma unroll
      for (int n = 0; n < kSplitsInFlight; ++n)
        if (n < left) splits[n] = read<Quad>(from + u64(n) * p.split_stride);
      from += u64(kSplitsInFlight) * p.split_stride;
#pragma unroll
      for (int n = 0; n < kSplitsInFlight; ++n)
#pragma unroll
        for (int i = 0; i < 4; ++i) total[i] += splits[n][i];
    }
    return total;
  }
};

// Each warp's sum of squares and largest magnitude. Tokens alternate between two of these, so each needs one barrier.
struct Totals {
  Vector<float, kWarps> squares, tops;

  // Every warp of the block must take part, for each token.
  static RTC_FN const Totals& join(int token, float squares = 0, float top = 0) {
    Totals& totals = reinterpret_cast<Totals*>(shared_memory())[token & 1];
    if (lane() == 0) totals.squares[thread_index() / kLanes] = squares, totals.tops[thread_index() / kLanes] = top;
    sync_block();
    return totals;
  }

  RTC_FN float inverse_rms(const RmsNorm& norm) const {
    const auto parts = squares;
    Quad sum = {};
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum[warp % 4] += parts[warp];
    return fast_reciprocal(sqrtf(((sum[0] + sum[1]) + (sum[2] + sum[3])) * norm.inverse_width + norm.eps));
  }

  RTC_FN float top() const { return warp_max(tops[lane() % kWarps], kWarps - 1); }
};
static_assert(2 * sizeof(Totals) <= kSharedBytes);

RTC_FN float warp_squares(const Quad& x) { return warp_sum((x[0] * x[0] + x[1] * x[1]) + (x[2] * x[2] + x[3] * x[3])); }

RTC_FN Index slot_of(const Tensor& slots, int token) {
  return slots.data ? Index::load(at(slots, token), slots.dtype) : Index{u32(token)};
}

// `top` is the largest magnitude of the token, if it is to have one scale. Every lane of the warp must take part.
RTC_FN void store_cq(const CqResult& cq, int token, int width, int first, Quad x, float top) {
  const i64 index = i64(token) * width + first;
  if (cq.dtype == Dtype::bf16) {
    if (first < width) write(cq.values + 2 * index, narrowed<u16>(encode(x, Dtype::bf16)));
    return;
  }
  if (cq.scales) {
    const float scale = fitted_scale(top, cq.largest);
    x = map<float>(x, [&](float value) { return value / scale; });
    if (first == 0) write(cq.scales + 4 * i64(token), scale);
  } else {
    x = decode(encode(x, Dtype::bf16), Dtype::bf16);
    const int exponent = max(exponent_of(warp_max(quad_magnitude(x), kExponentRun / 4 - 1)) - 8, -127);
    x = times(x, power_of_two(-exponent));  // below 2^9, as e4m3 is
    if (first < width && first % kExponentRun == 0) write(cq.exponents + index / kExponentRun, u8(exponent + 127));
  }
  if (first < width) write(cq.values + index, int8_or_e4m3(x, cq.dtype));
}

// Two adjacent lanes hold four pairs. The even one gives their channels of the first half, the odd one of the second.
RTC_FN Quad rotated(const Quad& own, const Quad& cos, const Quad& sin) {
  const Quad other = map<float>(own, [](float value) { return shuffle(value, lane() ^ 1); });
  const bool is_odd = lane() % 2;
  const Quad with_cos =
      is_odd ? Quad{{other[1], other[3], own[1], own[3]}} : Quad{{own[0], own[2], other[0], other[2]}};
  const Quad with_sin =
      is_odd ? Quad{{other[0], other[2], own[0], own[2]}} : Quad{{-own[1], -own[3], -other[1], -other[3]}};
  Quad y;
#pragma unroll
  for (int i = 0; i < 4; ++i) y[i] = with_cos[i] * cos[i] + with_sin[i] * sin[i];
  return y;
}

// Every lane of the warp must take part.
template <bool kIsRope>
RTC_FN void store_key(const PrologNormParams& p, const Index& slot, int first, Quad x) {
  if (!slot.is_below(p.capacity)) return;
  const KeyPart& part = p.parts[kIsRope];
  const u32 page = slot.low / p.block_size, offset = slot.low % p.block_size, run = first >> part.run_bits;
  const Row to = row_of(part.cache, page, offset, run, part.width);
  const int column = first - (run << part.run_bits);
  if (part.is_plain) {
    if (first < part.width) write(to.data + 2 * column, narrowed<u16>(encode(x, Dtype::bf16)));
    return;
  }
  const Row scales = row_of(part.scale, page, offset, 0, part.width);
  if (!kIsRope && p.grouping.channels) return store_grouped(to, scales, first, x, p.grouping);
  if (first >= part.width) return;
  const Quad scale = load_scales(scales, part.scale.value, first);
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
    const Quad smooth = p.smooth ? read<Quad>(smooths) : Quad{{1, 1, 1, 1}}, x = own.sum(token);
    const Quad y = times(times(x, widened(gamma)), times(smooth, norm.factor));
    const Totals& totals = Totals::join(token, warp_squares(x), p.cq.scales ? warp_max(quad_magnitude(y)) : 0);
    const float inverse_rms = totals.inverse_rms(norm);
    store_cq(p.cq, token, own.width, own.first, times(y, inverse_rms), p.cq.scales ? totals.top() * inverse_rms : 0);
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
    const Quad x = own.sum(token);
    const float factor = norm.factor * Totals::join(token, warp_squares(x)).inverse_rms(norm);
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
    const Quad x = own.sum(token);
    Totals::join(token);
    store_key<true>(p, slot, own.exist() ? first : own.width, rotated(x, widened(cos), widened(sin)));
  }
}

// Declaring the largest block there is holds a thread to 64 registers, which leaves room for the next product.
RTC_KERNEL(prolog_norm, PrologNormParams, 1024 / kLanes) {
  admit_next_kernel();
  const bool is_key = block_index() % 2;
  const int warp_first = warp_in_block() * kWarpValues, q_rank = p.norms[0].width;
  const Columns own(p, is_key ? q_rank : 0, 4 * thread_index(), is_key ? p.norms[1].width : q_rank);
  if (warp_first < own.width) return is_key ? do_latent(p, own) : do_cq(p, own);
  if (is_key && warp_first == kMaxKeyRank)
    return do_rope(p, Columns(p, q_rank + own.width, 4 * lane(), p.parts[1].width));
#pragma unroll 1
  for (int token = own.tokens.begin; token < own.tokens.end; ++token) Totals::join(token);
}

}  // namespace rtc
