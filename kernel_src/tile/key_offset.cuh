// The scale of a key that is stored less a multiple of its sequence's offset. ops/kv_cache/offsets.py has the format.
#pragma once
#include "target/target.cuh"

namespace rtc {

RTC_FN float offset_multiple(float scale) { return scale < 0 ? bit_cast<float>(bit_cast<u32>(scale) << 16) : 0.0f; }

// Its size is at least `scale`. `multiple` is a bf16.
RTC_FN float with_offset_multiple(float scale, float multiple) {
  return -bit_cast<float>((bit_cast<u32>(scale) + 0xffff & 0xffff0000) | bit_cast<u32>(multiple) >> 16);
}

}  // namespace rtc
