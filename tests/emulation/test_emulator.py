"""The emulator itself: its matrix instructions against their published layouts, its barriers, and planted bugs."""

import json

import numpy as np
import pytest

from rtc_attn.core.targets import TARGETS
from tests.support import emulator
from tests.support.emulator.probe import run_probe
from tests.support.oracle import BF16, FP16


def assert_multiplies(target, tables, dtype, call, columns=16, depth=16):
    """`tables` has the [row, column] of each element of each lane. `call` is C++ on the lane's a, b and c."""
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-9, 9, shape) for shape in ((16, depth), (depth, columns), (16, columns)))

    def in_lanes(matrix, operand):
        return matrix[tuple(np.moveaxis(tables[operand], -1, 0))]

    operands = (in_lanes(a, "A").astype(dtype), in_lanes(b, "B").astype(dtype), in_lanes(c, "CD").astype(np.float32))
    views = "".join(
        f"auto& {name} = reinterpret_cast<{kind}(*)[{x[0].nbytes // 4}]>(p.{name})[lane()];"
        for name, kind, x in zip("abc", ("u32", "u32", "float"), operands, strict=True)
    )
    np.testing.assert_array_equal(run_probe(target, views + call, *operands), in_lanes(a @ b + c, "CD"))


@pytest.mark.parametrize(("name", "dtype"), [("fp16", FP16), ("bf16", BF16)])
@pytest.mark.parametrize(
    ("target", "table"), [("gfx942", "mfma"), ("gfx1100", "wmma_gfx11"), ("gfx1201", "wmma_gfx12")]
)
def test_mfma_and_wmma_have_amds_published_layouts(target, table, name, dtype):
    tables = json.loads((emulator.HERE / f"{table}_16x16x16.json").read_text())
    assert_multiplies(target, tables, dtype, f"{table[:4]}_16x16x16<Dtype::{name}>(c, a, b);")


def test_gfx950s_deeper_mfma_has_the_layout_of_amds_8_bit_one():
    """AMD's calculator does not know gfx950."""
    tables = json.loads((emulator.HERE / "mfma_16x16x16.json").read_text())
    a = np.array([[(lane % 16, lane // 16 * 8 + i) for i in range(8)] for lane in range(64)])
    call = "mfma_16x16x32<Dtype::bf16>(c, a, b);"
    assert_multiplies("gfx950", tables | {"A": a, "B": a[..., ::-1]}, BF16, call, depth=32)


def test_turings_mma_has_the_layout_of_the_ptx_manual():
    a = [[(lane // 4 + i // 2 * 8, lane % 4 * 2 + i % 2) for i in range(4)] for lane in range(32)]
    b = [[(lane % 4 * 2 + i, lane // 4) for i in range(2)] for lane in range(32)]
    assert_multiplies("sm_75", {"A": a, "B": b, "CD": a}, FP16, "mma_m16n8k8(c, a[0], a[1], b[0]);", 8, 8)


def test_rdna_3_needs_the_same_operands_in_both_halves_of_a_warp():
    body = "float c[8] = {}; const u32 a[8] = {u32(lane())}; wmma_16x16x16<Dtype::fp16>(c, a, a);"
    with pytest.raises(emulator.KernelFault, match="different operands"):
        run_probe("gfx1100", body, *ONES)


ONES = (np.ones(128, np.float32),) * 3


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("p.c[97 + lane()] = 0;", "out of bounds, in block 0, thread 31"),
        ("shared_memory()[1024] = 0;", "out of bounds"),
        ("p.c[0] = read<Float4>(reinterpret_cast<char*>(p.a + 1))[0];", "misaligned"),
        ("if (lane() != 3) sync_warp();", "not at the same collective, in block 0, thread 3"),
    ],
)
def test_planted_faults_are_reported(body, message):
    with pytest.raises(emulator.KernelFault, match=message):
        run_probe("sm_80", body, *ONES)


@pytest.mark.parametrize(("wait", "sync"), [(0, True), (1, True), (0, False)])
def test_a_copy_is_seen_only_after_its_wait_and_a_sync(wait, sync):
    body = f"""
      AsyncCopy<4> copy;
      copy.start(shared_memory() + 4 * lane(), reinterpret_cast<char*>(p.a), true);
      copy.flush();
      commit_copies();
      wait_for_copies<{wait}>();
      {"sync_warp();" * sync}
      p.c[lane()] = read<float>(shared_memory() + 4 * (lane() ^ 1));"""
    assert (run_probe("sm_80", body, *ONES) == 1).all() == (wait == 0 and sync)


def test_a_write_between_shared_memory_and_its_guard_page_is_reported():
    with pytest.raises(emulator.KernelFault, match="out of bounds, to shared byte 128"):
        run_probe("sm_80", "shared_memory()[128] = 0;", *ONES, shared_bytes=128)


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
@pytest.mark.parametrize("sync", [True, False])
def test_warps_see_each_others_copies_only_after_a_block_barrier(target, sync):
    threads = 15 * TARGETS[target].warp_size
    body = f"""
      if (warp_in_block() == 15) return;
      for (int i = thread_index(); i < 300 * {threads}; i += {threads}) {{
        AsyncCopy<4> copy;
        copy.start(shared_memory() + 4 * (i % {threads}), reinterpret_cast<char*>(p.a + thread_index()), true);
        copy.flush();
      }}
      commit_copies();
      {"sync_block();" * sync}
      wait_for_copies<0>();
      {"sync_block();" * sync}
      p.c[thread_index()] = read<float>(shared_memory() + 4 * ({threads - 1} - thread_index()));"""
    x = np.arange(threads, dtype=np.float32)
    assert (run_probe(target, body, x, x, x, warps=16, shared_bytes=4096) == x[::-1]).all() == sync


def test_blocks_run_backwards_and_their_warps_in_both_orders():
    body = "if (lane() == 0) p.c[atomic_add(p.a, 1)] = 10 * block_index() + thread_index() / kLanes;"
    order = run_probe("sm_80", body, *(np.zeros(6, np.float32),) * 3, warps=3, blocks=2)
    assert order.tolist() == [12, 11, 10, 0, 1, 2]
