// Reads a box of a tensor as Hopper's TMA does.
#include <algorithm>

#include "runtime.h"

namespace emulator {
namespace {

// As tensor_map.py packs it. Axis 0 is in elements, and its stride is their size.
struct Map {
  long long address, shape[4], strides[4], box[4];

  bool has(int axis, long long index) const { return index >= 0 && index < shape[axis]; }
};

}  // namespace

void tma_load(void* to, const void* encoded, u64* barrier, int x, int y, int z, int w) {
  if (u64(encoded) % 64) fail("a misaligned tensor map");
  const Map& map = *static_cast<const Map*>(encoded);
  if (map.box[0] * map.strides[0] != 128) fail("a tensor map that was never encoded");
  const u64 rows = map.box[1] * map.box[2] * map.box[3];
  const u32 offset = shared_offset(to, rows * 128);
  if (offset % 1024) fail("a misaligned TMA destination, shared byte %u", offset);
  const long long first = x * map.strides[0], row_bytes = map.shape[0] * map.strides[0];
  if (first % 16) fail("a misaligned TMA source: the box starts at byte %lld of a row", first);

  std::vector<char> data(rows * 128);
  for (u32 row = 0; row < rows; ++row) {
    const long long i = y + row % map.box[1], j = z + row / map.box[1] % map.box[2];
    const long long k = w + row / map.box[1] / map.box[2];
    if (!map.has(1, i) || !map.has(2, j) || !map.has(3, k)) continue;
    const auto source = reinterpret_cast<char*>(map.address) + i * map.strides[1] + j * map.strides[2] +
                        k * map.strides[3];
    for (long long byte = std::max(first, 0ll); byte < std::min(first + 128, row_bytes); byte += 16)
      memcpy(&data[swizzle(row * 128 + byte - first)], source + byte, std::min(row_bytes - byte, 16ll));
  }
  rank_first();
  load_through(barrier, offset, std::move(data));
}

}  // namespace emulator
