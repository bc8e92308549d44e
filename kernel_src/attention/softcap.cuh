// The soft cap, cap * tanh(score / cap), to the precision of fp32.
#pragma once
#include "target/target.cuh"

namespace rtc {

// Most tiles stay well below the cap, where a polynomial replaces tanh and its exponential.
template <class Layout, int kBlocks>
RTC_FN void apply_softcap(typename Layout::C (&s)[kBlocks], float cap, float inverse) {
  constexpr float kSmall = 0.6f;
  const auto small = [&](float x) {  // x tanh(y) / y for y = x / cap, to 2e-7
    const float t = x * x * (inverse * inverse);
    return x * fmaf(fmaf(fmaf(fmaf(0.015640253f, t, -0.052230973f), t, 0.133135184f), t, -0.333326215f), t, 1.0f);
  };
  const auto large = [&](float x) {
    return cap - 2 * cap * fast_reciprocal(1 + fast_exp2(x * (2 * kLog2E * inverse)));
  };
  float amax = 0;
  update<Layout>(s, [&](float x, int, int) { return amax = fmaxf(amax, fabsf(x)), x; });
  if (warp_any(amax >= kSmall * cap))
    update<Layout>(s, [&](float x, int, int) { return fabsf(x) < kSmall * cap ? small(x) : large(x); });
  else
    update<Layout>(s, [&](float x, int, int) { return small(x); });
}

}  // namespace rtc
