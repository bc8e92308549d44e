"""The emulator's Hopper instructions: TMA and wgmma against NumPy, and that it notices planted bugs."""

import struct
from dataclasses import replace

import numpy as np
import pytest

from rtc_attn.core.dtypes import Dtype
from rtc_attn.jit.sources import source_of
from rtc_attn.jit.spec import HelperSpec
from rtc_attn.jit.structs import TensorMap
from rtc_attn.ops.convert import CONVERT_KERNEL
from tests.support import emulator
from tests.support.backends import Emulated

KERNEL = """
#include "target/hopper/instructions.cuh"
#include "target/target.cuh"
namespace rtc {{
struct alignas(64) TensorMaps {{ TensorMap a, b; float* c; }};
struct alignas(1024) Tiles {{ char a[2 * 8192], b[2 * 32768]; Mbarrier full, empty; }};
u64 describe(const char* tile, u64 slab_bytes = 0) {{
  return 0x40000040ull << 32 | slab_bytes / 16 << 16 | shared_address(tile) / 16;
}}
RTC_KERNEL(probe, TensorMaps, {warps}) {{
  Tiles& s = *reinterpret_cast<Tiles*>(shared_memory());
  const int warp = warp_in_block();
  if (thread_index() == 0) s.full.init(1), s.empty.init(4);
  sync_block();
  {body}
}}
}}
"""


def map_of(x, box):
    """Of an array with up to four axes. The box is innermost first."""
    x = x[(None,) * (4 - x.ndim)]
    return TensorMap(None, x.itemsize, x.shape[::-1], x.strides[-2::-1], (*box, 1, 1)[:4])


def run(body, a, a_box, b, b_box, c_shape, warps=4):
    backend = Emulated("sm_90a")
    target = backend.gpu.chip.target
    source = replace(source_of(HelperSpec(target, CONVERT_KERNEL)), text=KERNEL.format(body=body, warps=warps))
    a, b, c = (backend.put(x).values for x in (a, b, np.zeros(c_shape, np.float32)))
    maps = (backend.gpu.encode_map(map_of(x, box), x.ctypes.data) for x, box in ((a, a_box), (b, b_box)))
    params = np.frombuffer(struct.pack("128s128sQ56x", *maps, c.ctypes.data), np.uint64)
    emulator.load(source, target)(params.ctypes.data, 1, warps, 81 * 1024)
    return c


STORE = """
  for (int i = 0; i < kWidth / 2; ++i)
    p.c[(16 * warp + lane() / 4 + i / 2 % 2 * 8) * kWidth + i / 4 * 8 + lane() % 4 * 2 + i % 2] = c[i];"""


def product(dtype, a, b, in_registers=False, transposed=False, repeats=1):
    """The sum of `repeats` times a @ b, where a is 64 rows of 256 bytes."""
    width, slab = b.shape[1], 128 // dtype.itemsize
    b = np.ascontiguousarray(b if transposed else b.T).astype(dtype.numpy)
    b_slabs, slab_bytes = -(-b.shape[1] // slab), 128 * len(b)
    b_step = "2048 * k" if transposed else f"k / 4 * {slab_bytes} + k % 4 * 32"
    body = f"""
      constexpr int kWidth = {width};
      if (thread_index() == 0) {{
        for (int i = 0; i < 2; ++i) tma_load(s.a + 8192 * i, p.a, s.full, {slab} * i, 0, 0, 0);
        s.full.arrive_expect_tx(2 * 8192 + {b_slabs * slab_bytes});
        for (int i = 0; i < {b_slabs}; ++i) tma_load(s.b + {slab_bytes} * i, p.b, s.full, {slab} * i, 0, 0, 0);
      }}
      s.full.wait(0);
      u32 a[8][4];
      for (int k = 0; k < 8; ++k) {{
        const int row = 16 * warp + lane() % 16, chunk = k % 4 * 2 + lane() / 16;
        ldmatrix<false>(a[k], s.a + k / 4 * 8192 + 128 * row + 16 * (chunk ^ row % 8));
      }}
      float c[kWidth / 2];
      for (float& x : c) x = kNaN;
      for (int step = 0; step < 8 * {repeats}; ++step) {{
        const int k = step % 8;
        if (k % 4 == 0) wgmma_fence();
        Wgmma<kWidth>::start<Dtype::{dtype}, {transposed:d}>(
            c, {"a[k]" if in_registers else "describe(s.a + k / 4 * 8192 + k % 4 * 32)"},
            describe(s.b + {b_step}, {slab_bytes}), step > 0);
        if (k % 4 == 3) wgmma_commit(), wgmma_wait<1>();
      }}
      wgmma_wait<0>();
      {STORE}"""
    return run(body, a.astype(dtype.numpy), (slab, 64), b, (slab, len(b)), (64, width))


@pytest.mark.parametrize(
    ("dtype", "width", "in_registers", "transposed"),
    [
        (Dtype.fp16, 256, False, False),
        (Dtype.fp16, 80, True, True),
        (Dtype.bf16, 16, True, False),
        (Dtype.bf16, 256, False, True),
        (Dtype.fp8_e4m3, 176, False, False),
        (Dtype.fp8_e4m3, 64, True, False),
    ],
)
def test_wgmma_multiplies_tiles_that_tma_loaded(dtype, width, in_registers, transposed):
    rng, depth = np.random.default_rng(0), 256 // dtype.itemsize
    a, b = rng.integers(-8, 9, (64, depth)) / 512, rng.integers(-8, 9, (depth, width)) / 2
    a[37, 5] = np.nan  # stays in its row
    np.testing.assert_array_equal(product(dtype, a, b, in_registers, transposed), a @ b)


def test_a_long_fp8_sum_loses_accuracy():
    rng = np.random.default_rng(0)
    a, b = (rng.random(shape).astype(Dtype.fp8_e4m3.numpy).astype(float) for shape in ((64, 256), (256, 16)))
    short, long = (1 - product(Dtype.fp8_e4m3, a, b, repeats=n) / (n * a @ b) for n in (1, 128))
    assert short.max() < 1e-3 and 5e-3 < long.min() < long.max() < 5e-2


def test_a_box_lands_swizzled_with_zeros_outside_the_tensor():
    x = np.arange(1, 1 + 2 * 3 * 5 * 40, dtype=np.float32).reshape(2, 3, 5, 40)[..., :37]
    body = """
      if (lane() == 0) tma_load(s.a, p.a, s.full, 16, -1, 2, 0), s.full.arrive_expect_tx(12 * 128);
      s.full.wait(0);
      for (int row = 0; row < 12; ++row)
        p.c[32 * row + lane()] = read<float>(s.a + 128 * row + (4 * lane() ^ row % 8 * 16));"""
    box = (32, 3, 2, 2)
    expected = np.pad(x, ((0, 0), (0, 1), (1, 0), (0, 11)))[:, 2:, :3, 16:]
    np.testing.assert_array_equal(run(body, x, box, x, box, box[::-1], warps=1), expected)


@pytest.mark.parametrize(
    ("change", "pointer", "message"),
    [
        ({}, 8, "pointer"),
        ({"strides": (136, 0, 0)}, 0, "multiples of 16"),
        ({"strides": (-128, 0, 0)}, 0, "from 0"),
        ({"shape": (64, 0, 1, 1)}, 0, "extents"),
        ({"box": (64, 257, 1, 1)}, 0, "box sides"),
        ({"box": (32, 8, 1, 1)}, 0, "128 bytes"),
    ],
)
def test_maps_that_the_driver_refuses_are_refused(change, pointer, message):
    with pytest.raises(ValueError, match=message):
        emulator.GPUS[0].encode_map(replace(map_of(np.ones((8, 64), np.float16), (64, 8)), **change), pointer)


# Warp 4 passes three tiles through one buffer to a warpgroup, which sums the first 16 columns of each.
PIPELINE = f"""
  constexpr int kWidth = 16;
  float c[8] = {{}};
  u32 a[4] = {{0x3c003c00, 0x3c003c00, 0x3c003c00, 0x3c003c00}};
  for (int tile = 0; tile < 3; ++tile)
    if (warp == 4) {{
      s.empty.wait(~tile & 1);
      if (lane() == 0) s.full.arrive_expect_tx(2048), tma_load(s.b, p.b, s.full, 0, 0, tile, 0);
    }} else {{
      s.full.wait(tile & 1);
      wgmma_fence();
      Wgmma<kWidth>::start<Dtype::fp16, false>(c, a, describe(s.b), true);
      wgmma_commit();
      wgmma_wait<0>();
      if (lane() == 0) s.empty.arrive();
    }}
  if (warp == 4) return;
  {STORE}"""
TILES = np.random.default_rng(0).integers(-9, 9, (3, 16, 64)).astype(np.float16)
WAIT, RELEASE = "wgmma_wait<0>();", "if (lane() == 0) s.empty.arrive();"
LAST_LOAD = "if (thread_index() == 0) tma_load(s.a, p.a, s.full, 0, 0, 0, 0);"


def run_pipeline(body):
    return run(body, TILES, (64, 16), TILES, (64, 16), (64, 16), warps=5)


def test_a_producer_feeds_a_warpgroup():
    assert (run_pipeline(PIPELINE) == TILES[..., :16].sum((0, 2))).all()


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("(2048)", "(4096)", "(?s)deadlock.*warp 0 .* 0 of 1 arrivals and 2048 bytes.*warp 4 .* 4 of 4 arrivals"),
        ("(2048)", "(1024)", "1024 more bytes than were announced"),
        ("if (lane() == 0) s.full", "if (lane() < 2) s.full", "too many arrivals"),
        ("s.empty.wait", "(&s.empty)[1].wait", "uninitialised"),
        (f"{WAIT}\n      {RELEASE}", RELEASE + WAIT, "tile of B .* overwritten"),
        ("s.full.wait(tile & 1);", "s.full.wait(1);", "not yet loaded"),
        ("if (warp == 4) return;", f"{LAST_LOAD} if (warp == 4) return;", "nobody waited"),
        (WAIT, f"s.b[0] = 1; {WAIT}", "tile of B at shared byte 16384 was overwritten"),
        (WAIT, f"a[3] = 0; {WAIT}", "A registers .* overwritten"),
        (WAIT, f"c[7] *= 0.5f; {WAIT}", "accumulator was overwritten"),
        ("wgmma_fence();", "if (tile == 0) wgmma_fence();", "no wgmma_fence"),
        ("describe(s.b)", "describe(s.b) ^ 3ull << 62", "not a 128-byte swizzle"),
    ],
)
def test_planted_faults_are_reported(right, wrong, message):
    assert PIPELINE.count(right) == 1
    with pytest.raises(emulator.KernelFault, match=message):
        run_pipeline(PIPELINE.replace(right, wrong))


def test_a_result_is_nan_until_its_wait():
    assert np.isnan(run_pipeline(PIPELINE.replace(WAIT, STORE + WAIT).removesuffix(STORE))).all()


def ping_pong(count):
    """Two pairs of warps take turns as in a ping-pong schedule, and note whose turn it was."""
    body = f"""
      const int pair = warp / 2;
      if (pair == 0) named_barrier_arrive(1, {count});
      for (int turn = 0; turn < 3; ++turn) {{
        named_barrier_sync(1 + pair, {count});
        if (lane() == 0) p.c[1 + int(p.c[0]++)] = pair;
        named_barrier_arrive(2 - pair, {count});
      }}"""
    return run(body, TILES, (64, 16), TILES, (64, 16), 13)[1:].tolist()


def test_named_barriers_order_warps_and_a_wrong_count_deadlocks():
    assert ping_pong(4) == [0, 0, 1, 1] * 3
    with pytest.raises(emulator.KernelFault, match=r"(?s)deadlock.*warp 3 waits for named barrier 2, with 2 of 5"):
        ping_pong(5)


def test_floats_are_packed_as_e4m3_permuted_and_stored_as_matrices():
    codes = np.arange(127, dtype=np.uint8).view(Dtype.fp8_e4m3.numpy).astype(np.float32)
    sizes = np.concatenate([codes, (codes[1:] + codes[:-1]) / 2, [465, np.inf, 1e-30]], dtype=np.float32)
    x = np.concatenate([sizes, -sizes]).reshape(32, 16)
    body = """
      if (lane() == 0) s.full.arrive_expect_tx(32 * 128), tma_load(s.a, p.a, s.full, 0, 0, 0, 0);
      s.full.wait(0);
      u32 r[4];
      for (int j = 0; j < 4; ++j) {
        const Float4 x = read<Float4>(s.a + 128 * lane() + 16 * (j ^ lane() % 8));
        r[j] = permute_bytes(pack_e4m3(x[3], 0, x[0], 0), pack_e4m3(0, x[2], 0, x[1]), 0x0572);
      }
      stmatrix<false>(r, s.b + 16 * lane());
      for (int j = 0; j < 4; ++j) p.c[4 * lane() + j] = read<float>(s.b + 128 * j + 4 * lane());"""
    packed = run(body, x, (32, 32), x, (32, 32), (32, 4), warps=1).view(np.uint8)
    np.testing.assert_array_equal(packed, x.clip(-448, 448).astype(Dtype.fp8_e4m3.numpy).view(np.uint8))
