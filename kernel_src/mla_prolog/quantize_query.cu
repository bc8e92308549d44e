// Quantises the absorbed query of the MLA prolog. A warp takes one head of one token, and finds the scale that
// fits its latent part. The rope part stays bf16, but is divided by that scale too.
#include "generated/ops/mla_prolog/launch.cuh"
#include "generated/spec.cuh"
#include "tile/groups.cuh"

namespace rtc {

constexpr int kVec4s = kMaxKeyRank / kWarpValues;
constexpr float kLargestBf16 = __builtin_bit_cast(float, 0x7f7f0000);

RTC_KERNEL(quantize_query, QuantizeQueryParams, kWarps) {
  const u32 row = warp_in_grid<kWarps>();
  pdl_wait_and_launch_dependents();
  if (row >= p.rows) return;

  const int first = 4 * lane();
  const char* const from = p.source + 4 * (i64(row) * (p.latent_dim + p.rope_dim) + first);
  const Float4 rope = first < p.rope_dim ? read<Float4>(from + 4 * p.latent_dim) : Float4{};
  const float rope_factor = load_scale(p.rope_factor);
  Float4 latent[kVec4s] = {};
  float amax = 0;
#pragma unroll
  for (int n = 0; n < kVec4s; ++n)
    if (first + n * kWarpValues < p.latent_dim) latent[n] = read<Float4>(from + 4 * n * kWarpValues);
#pragma unroll
  for (int n = 0; n < kVec4s; ++n) amax = fmaxf(amax, amax4(latent[n]));

  const float scale = fitted_scale(warp_max(amax), p.largest);
  if (lane() == 0) write(p.scales + 4 * i64(row), scale);
#pragma unroll
  for (int n = 0; n < kVec4s; ++n) {
    const Float4 x = map<float>(latent[n], [&](float value) { return value / scale; });
    const int channel = first + n * kWarpValues;
    if (channel < p.latent_dim) write(p.latent + i64(row) * p.latent_dim + channel, int8_or_e4m3(x, p.dtype));
  }
  const auto rescaled = [&](float value) { return clamp(value * rope_factor / scale, -kLargestBf16, kLargestBf16); };
  const Bits4 bits = encode(map<float>(rope, rescaled), Dtype::bf16);
  if (first < p.rope_dim) write(p.rope + 2 * (i64(row) * p.rope_dim + first), narrowed<u16>(bits));
}

}  // namespace rtc
