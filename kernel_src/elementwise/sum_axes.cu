// Sums an fp32 array over some of its axes, in a fixed order. A result takes one thread, or with many terms a warp.
#include "generated/ops/sum_axes.cuh"
#include "generated/spec.cuh"
#include "tile/tensor.cuh"

namespace rtc {

// Element n of a tensor, counted through `shape`.
RTC_FN char* element(const Tensor& t, const Divisor (&shape)[4], u32 n) {
  const u32 row = n / shape[3], plane = row / shape[2];
  return at(t, plane / shape[1], plane % shape[1], row % shape[2], n % shape[3]);
}

RTC_KERNEL(sum_axes, SumAxesParams, kWarps) {
  const u32 warp = warp_in_grid<kWarps>(), n = p.takes_warps ? warp : warp * kLanes + lane();
  pdl_wait_and_launch_dependents();
  if (n >= p.results) return;

  Tensor terms = p.terms;
  terms.data = element(p.first_terms, p.result_shape, n);
  float sum = 0;
#pragma unroll 8
  for (u32 term = p.takes_warps ? lane() : 0; term < p.term_count; term += p.takes_warps ? kLanes : 1)
    sum += read<float>(element(terms, p.term_shape, term));
  if (p.takes_warps) sum = warp_sum(sum);
  if (!p.takes_warps || lane() == 0) store_float(element(p.result, p.result_shape, n), p.result.dtype, sum);
}

}  // namespace rtc
