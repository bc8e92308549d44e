// What lies between the products of the MLA prolog: both RMS norms, the quantisation of cq, and the key's way to
// the cache. Even blocks take cq and odd ones the key, and a thread holds four channels of a token.
//
// With few tokens this is all latency, so a token costs one round of loads and one barrier. With many, a block
// takes several in turn, having asked L2 for them all.
#include "generated/spec.cuh"
#include "tile/groups.cuh"

namespace rtc {

constexpr int kSplitsInFlight = 8;
static_assert(kWarps * kWarpValues >= kMaxQueryRank && kMaxKeyRank % kWarpValues == 0);

using Halves = Vector<u16, 4>;

RTC_FN Quad widened(const Halves& bits) { return map<float>(bits, half_to_float<Dtype::bf16>); }
RTC_FN Quad times(const Quad& x, const Quad& y) { return {{x[0] * y[0], x[1] * y[1], x[2] * y[2], x[3] * y[3]}}; }
RTC_FN Quad times(const Quad& x, float y) { return times(x, Quad{{y, y, y, y}}); }

RTC_FN Quad sum_of_splits(const PrologNormParams& p, const char* from) {
  if (p.splits == 1) return read<Quad>(from);
  Quad sum = {};
#pragma unroll 1
  for (int left = p.splits; left > 0; left -= kSplitsInFlight) {
    Quad splits[kSplitsInFlight] = {};
#pragma unroll
    for (int n = 0; n < kSplitsInFlight; ++n, from += p.split_stride)
      if (n < left) splits[n] = read<Quad>(from);
#pragma unroll
    for (int n = 0; n < kSplitsInFlight; ++n)
#pragma unroll
      for (int i = 0; i < 4; ++i) sum[i] += splits[n][i];
  }
  return sum;
}

// The block's sum of squares and largest magnitude. Tokens alternate between two, so each needs one barrier.
struct Totals {
  Vector<float, kWarps> squares, tops;

  static RTC_FN Totals& of(int token) { return reinterpret_cast<Totals*>(shared_memory())[token % 2]; }

  RTC_FN float inverse_rms(const RmsNorm& norm) const {
    const auto parts = squares;
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += parts[warp];
    return 1.0f / sqrtf(sum * norm.inverse_width + norm.eps);
  }

  RTC_FN float top() const { return warp_max(tops[lane() % kWarps], kWarps - 1); }
};
static_assert(2 * sizeof(Totals) <= kSharedBytes);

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
  const Quad with_cos = is_odd ? Quad{{other[1], other[3], own[1], own[3]}} : Quad{{own[0], own[2], other[0], other[2]}};
  const Quad with_sin =
      is_odd ? Quad{{other[0], other[2], own[0], own[2]}} : Quad{{-own[1], -own[3], -other[1], -other[3]}};
  Quad y;
#pragma unroll
  for (int i = 0; i < 4; ++i) y[i] = with_cos[i] * cos[i] + with_sin[i] * sin[i];
  return y;
}

// Every lane of the warp must take part.
RTC_FN void store_key(const PrologNormParams& p, bool is_rope, u32 slot, int first, Quad x) {
  const KeyPart& part = p.parts[is_rope];
  const u32 page = slot / p.block_size, offset = slot - page * p.block_size.value;
  if (part.scaling != Scaling::none && first < part.width) {
    const Quad scale = load_scales(row_of(part.scale, page, offset, 0, part.width), part.scale.value, first);
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = part.scaling == Scaling::divide ? x[i] / scale[i] : x[i] * scale[i];
  }
  const int run = first >> part.run_bits;
  const Row to = row_of(part.cache, page, offset, run, part.width);
  if (p.grouping.channels && !is_rope) store_grouped(to, row_of(part.scale, page, offset, 0, 0), first, x, p.grouping);
  else if (first < part.width) to.store(first - (run << part.run_bits), x);
}

// Declaring the largest block there is holds a thread to 64 registers, which leaves room for the next product.
RTC_KERNEL(prolog_norm, PrologNormParams, 1024 / kLanes) {
  const bool is_key = block_index() % 2, is_rope = is_key && warp_in_block() * kWarpValues >= kMaxKeyRank;
  const RmsNorm& norm = p.norms[is_key];
  const int width = is_rope ? p.parts[1].width : norm.width, source = 4 * thread_index() - is_rope * kMaxKeyRank;
  const bool has_values = source < width, is_idle = source - 4 * lane() >= width;
  const int first = is_rope && has_values ? source / 8 * 4 + lane() % 2 * (width / 2) : source;
  const int column = source + is_key * p.norms[0].width + is_rope * p.norms[1].width;
  const int begin = block_index() / 2 * p.block_tokens, end = min(begin + p.block_tokens, p.tokens);
  const auto down = [&](int token) { return p.down + token * p.token_stride + 4 * column; };
  const bool smooths = p.smooth && !is_key, needs_top = p.cq.scales && !is_key;

  // An earlier kernel may still be writing any of these, so they only come as far as L2 before the wait.
  admit_next_kernel();
  if (has_values) {
    prefetch<8>(is_rope ? at(p.cos, begin, first) : norm.gamma + 2 * first);
    if (is_rope) prefetch<8>(at(p.sin, begin, first));
    if (smooths) prefetch<16>(p.smooth + 4 * first);
    if (is_key && p.slots.data) prefetch<4>(at(p.slots, begin));
  }
  wait_for_previous_kernel();

  Halves gamma = {};
  Quad smooth = {{1, 1, 1, 1}};
  if (has_values && !is_rope) gamma = read<Halves>(norm.gamma + 2 * first);
  if (has_values && smooths) smooth = read<Quad>(p.smooth + 4 * first);
#pragma unroll 1
  for (int token = begin + 1; has_values && token < end; ++token) prefetch<16>(down(token));

#pragma unroll 1
  for (int token = begin; token < end; ++token) {
    const u64 slot = is_key && p.slots.data ? load_integer(p.slots, token) : token;
    Halves cos = {}, sin = {};
    if (has_values && is_rope) cos = read<Halves>(at(p.cos, token, first)), sin = read<Halves>(at(p.sin, token, first));
    Quad x = has_values ? sum_of_splits(p, down(token)) : Quad{};

    float squares = 0, top = 0;
    if (!is_idle && !is_rope) {
      squares = warp_sum((x[0] * x[0] + x[1] * x[1]) + (x[2] * x[2] + x[3] * x[3]));
      x = times(times(x, widened(gamma)), times(smooth, norm.factor));
      if (needs_top) top = warp_max(quad_magnitude(x));
    }
    Totals& totals = Totals::of(token);
    if (lane() == 0) totals.squares[thread_index() / kLanes] = squares, totals.tops[thread_index() / kLanes] = top;
    sync_block();
    if (is_idle) continue;

    const float inverse_rms = totals.inverse_rms(norm);
    x = is_rope ? rotated(x, widened(cos), widened(sin)) : times(x, inverse_rms);
    if (!is_key) store_cq(p.cq, token, width, first, x, needs_top ? totals.top() * inverse_rms : 0);
    else if (slot < p.capacity) store_key(p, is_rope, slot, first, x);  // which a negative slot is not
  }
}

}  // namespace rtc
