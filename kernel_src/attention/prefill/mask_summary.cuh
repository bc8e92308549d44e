// What summarize_mask.cu makes of a column mask, for the prefill and backward kernels.
#pragma once
#include "tile/tensor.cuh"

namespace rtc {

// One of the two ranges of query tokens that do not see a key.
struct alignas(8) HiddenRows {
  u32 begin, count;

  RTC_FN bool contains(int token) const { return token - begin < count; }
};

// The summary of a range of keys. For each of the two hidden ranges, it has the tokens that are hidden from every key
// (`always`), and the hull of those that are hidden from any (`ever`).
struct MaskSummary {
  struct alignas(8) Rows : Range {};
  Rows rows[4];

  static RTC_FN constexpr int always(int range) { return range; }
  static RTC_FN constexpr int ever(int range) { return 2 + range; }
};

// An entry of a block mask.
RTC_FN bool is_set(const Tensor& blocks, const char* flag) {
  const Dtype type = blocks.dtype;
  return type == Dtype::boolean ? read<u8>(flag) : type == Dtype::int32 ? read<u32>(flag) : read<u64>(flag);
}

}  // namespace rtc
