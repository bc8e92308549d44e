// Copies between any strides and dtypes, with a scale: quantises, dequantises, packs and fills.
#include "generated/spec.cuh"
#include "tile/rows.cuh"

namespace rtc {

// Four iterations of a warp along a dense, aligned row. They test its dtype once, and their loads are in flight
// together.
struct VectorizedRow {
  static constexpr int kSteps = 4, kValues = kSteps * kWarpValues;
  using Bits = Vector<u32, 4 * kSteps>;

  const Row& row;
  i64 first;  // this lane's

  static RTC_FN bool suits(const Row& row) {
    return row.data && row.stride == size_of(row.dtype) && (u64(row.data) & 4 * row.stride - 1) == 0;
  }

  template <class T>
  RTC_FN Vector<T, 4>& vec4(int step) const {
    return reinterpret_cast<Vector<T, 4>*>(row.data + first * sizeof(T))[step * kLanes];
  }

  template <class T>
  RTC_FN Bits load_as() const {
    Vector<Vector<T, 4>, kSteps> vec4s;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) vec4s[step] = vec4<T>(step);
    return map<u32>(bit_cast<Vector<T, 4 * kSteps>>(vec4s), [](T b) { return b; });
  }

  template <class T>
  RTC_FN void store_as(const Bits& bits) const {
    const auto vec4s = bit_cast<Vector<Vector<T, 4>, kSteps>>(map<T>(bits, [](u32 b) { return b; }));
#pragma unroll
    for (int step = 0; step < kSteps; ++step) vec4<T>(step) = vec4s[step];
  }

  RTC_FN Bits load() const {
    return row.stride == 2 ? load_as<u16>() : row.stride == 1 ? load_as<u8>() : load_as<u32>();
  }

  RTC_FN void store(const Bits& bits) const {
    row.stride == 2 ? store_as<u16>(bits) : row.stride == 1 ? store_as<u8>(bits) : store_as<u32>(bits);
  }
};

RTC_KERNEL(convert, ConvertParams, kWarps) {
  const Segment segment = Segment::number(warp_in_grid<kWarps>(), p.grid);
  pdl_wait_and_launch_dependents();
  if (segment.is_outside(p.grid)) return;

  const Row to = segment.of(p.result), from = segment.of(p.source), scales = segment.of(p.scale);
  i64 first = segment.lane_begin();
  if (VectorizedRow::suits(to) && VectorizedRow::suits(from) && !(scales.data && scales.stride)) {
    const float scale = load_scales(scales, p.scale.value, 0)[0];
    for (i64 left = segment.end - segment.begin; left >= VectorizedRow::kValues; left -= VectorizedRow::kValues) {
      const VectorizedRow::Bits bits = VectorizedRow{from, first}.load();
      VectorizedRow{to, first}.store(converted(bits, from.dtype, to.dtype, p.scaling, [&](int) { return scale; }));
      first += VectorizedRow::kValues;
    }
  }
  for (; first < segment.end; first += kWarpValues) {
    const Float4 scale = load_scales(scales, p.scale.value, first);
    if (from.data) convert4(to, from, first, scale, p.scaling); else to.store(first, scale);
  }
}

}  // namespace rtc
