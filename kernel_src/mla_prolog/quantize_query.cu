// Quantises the absorbed query of the MLA prolog. A warp takes one head of one token, and finds the scale that
// fits its latent part. The rope part stays bf16, but is divided by that scale too.
#include "generated/spec.cuh"
#include "tile/groups.cuh"

namespace rtc {

constexpr int kQuads = kMaxKeyRank / kWarpValues;
constexpr float kLargestBf16 = __builtin_bit_cast(float, 0x7f7f0000);

RTC_KERNEL(quantize_query, QuantizeQueryParams, kWarps) {
  const u32 row = warp_in_grid<kWarps>();
  follow_previous_kernel();
  if (row >= p.rows) return;

  const int first = 4 * lane();
  const char* const from = p.source + 4 * (i64(row) * (p.latent_dim + p.rope_dim) + first);
  const Quad rope = first < p.rope_dim ? read<Quad>(from + 4 * p.latent_dim) : Quad{};
  const float rope_factor = load_scale(p.rope_factor);
  Quad latent[kQuads] = {};
  float top = 0;
#pragma unroll
  for (int n = 0; n < kQuads; ++n)
    if (first + n * kWarpValues < p.latent_dim) latent[n] = read<Quad>(from + 4 * n * kWarpValues);
#pragma unroll
  for (int n = 0; n < kQuads; ++n) top = fmaxf(top, quad_magnitude(latent[n]));

  const float scale = fitted_scale(warp_max(top), p.largest);
  if (lane() == 0) write(p.scales + 4 * i64(row), scale);
#pragma unroll
  for (int n = 0; n < kQuads; ++n) {
    const Quad x = map<float>(latent[n], [&](float value) { return value / scale; });
    const int channel = first + n * kWarpValues;
    if (channel < p.latent_dim) write(p.latent + i64(row) * p.latent_dim + channel, int8_or_e4m3(x, p.dtype));
  }
  const auto rescaled = [&](float value) { return clamp(value * rope_factor / scale, -kLargestBf16, kLargestBf16); };
  const QuadBits bits = encode(map<float>(rope, rescaled), Dtype::bf16);
  if (first < p.rope_dim) write(p.rope + 2 * (i64(row) * p.rope_dim + first), narrowed<u16>(bits));
}

}  // namespace rtc
