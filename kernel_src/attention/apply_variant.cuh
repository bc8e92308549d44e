// Applies a variant to several scores of a lane.
#pragma once
#include "generated/variant.cuh"

namespace rtc::variant {

struct Operands {
  float score;
  int head, q_pos, k_pos;
};

// Calls use(n, the result for operands_of(n)) for each n below kCount. A long variant is inlined once, in a loop that
// selects its registers: a copy for each score would take minutes to compile.
template <int kCount, class OperandsOf, class Use>
RTC_FN void apply_to_each(const VariantValues& values, int sequence, OperandsOf operands_of, Use use) {
  const auto result_of = [&](Operands x) { return apply(values, x.score, sequence, x.head, x.q_pos, x.k_pos); };
  if constexpr (!kIsLong) {
#pragma unroll
    for (int n = 0; n < kCount; ++n) use(n, result_of(operands_of(n)));
  } else {
#pragma unroll 1
    for (int chosen = 0; chosen < kCount; ++chosen) {
      Operands operands = {};
#pragma unroll
      for (int n = 0; n < kCount; ++n)
        if (n == chosen) operands = operands_of(n);
      const Result result = result_of(operands);
#pragma unroll
      for (int n = 0; n < kCount; ++n)
        if (n == chosen) use(n, result);
    }
  }
}

}  // namespace rtc::variant
