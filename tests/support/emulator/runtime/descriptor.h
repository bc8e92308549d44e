// Reads a wgmma operand out of shared memory, as its 64-bit descriptor says.
#pragma once
#include "runtime.h"

namespace emulator {

struct Descriptor {
  u32 start, leading, stride, slab;  // in bytes: the address, LBO, SBO and the swizzle's width

  explicit Descriptor(u64 bits)
      : start(bits % (1 << 14) * 16), leading((bits >> 16) % (1 << 14) * 16), stride((bits >> 32) % (1 << 14) * 16),
        slab(bits >> 63 ? 32 : 128) {
    if ((bits << 1 >> 1 & ~0x3fff3fff3fffull) != 1ull << 62)
      fail("wgmma descriptor %#llx is not a 128-byte swizzle or a 32-byte one, or has stray bits", bits);
    if (start % (8 * slab) >= slab) fail("a misaligned wgmma tile, at shared byte %u", start);
  }

  // Reads rows that run along K, into [rows][32 bytes].
  void read_k_major(u32* to, u32 first_row, u32 rows) const {
    for (u32 row = 0; row < rows; ++row) read_row(to + 8 * row, row_start(first_row + row), 32);
  }

  // Reads rows that run along M or N, into [16][width] of 16 bits.
  void read_mn_major(u32* to, u32 width) const {
    for (u32 k = 0; k < 16; ++k)
      for (u32 n = 0; n < width; n += 64)
        read_row(to + (k * width + n) / 2, row_start(k) + n / 64 * leading, width - n < 64 ? 2 * (width - n) : 128);
  }

 private:
  u32 row_start(u32 row) const { return start + row / 8 * stride + row % 8 * slab; }

  void read_row(u32* to, u32 at, u32 bytes) const {
    if (at % slab + bytes > slab) fail("a wgmma operand crosses the edge of its slab, at shared byte %u", at);
    if ((at | 127) >= block.shared_bytes) fail("a wgmma operand is out of bounds, at shared byte %u", at);
    if (is_loading[at / 128])
      fail("a TMA load is in flight to shared byte %u while a wgmma reads it: "
           "the tile is not yet loaded, or was released too early", at);
    const char* const shared = current.shared;
    for (u32 byte = 0; byte < bytes; byte += 16) memcpy(to + byte / 4, shared + swizzle(at + byte, slab), 16);
  }
};

}  // namespace emulator
