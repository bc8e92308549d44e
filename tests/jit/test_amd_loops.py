"""No AMD GPU times the kernels, so their main loops are held to what a fast one looks like."""

import re

import pytest

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.targets import TARGETS
from rtc_attn.ops.attention.decode import DecodeShape, decode_spec
from rtc_attn.ops.attention.prefill_config import PrefillShape, PrefillSpec, ScoreMods
from rtc_attn.ops.mla.config import MlaShape, mla_spec
from tests.support.disassembly import main_loop

BF16 = Dtype.bf16


def prefill(target):
    return PrefillSpec(TARGETS[target], PrefillShape(BF16, BF16, 128, 128), ScoreMods.none)


def decode(target, kv_dtype=BF16):
    return decode_spec(TARGETS[target], DecodeShape(BF16, kv_dtype, 128, 128, 16, 4), 1)


def mla(target):
    return mla_spec(TARGETS[target], MlaShape(BF16, BF16, BF16, 512, 64, 512), 128)


def count(loop, pattern):
    return sum(bool(re.match(pattern, name)) for name in loop)


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
@pytest.mark.parametrize("kernel", [prefill, decode, mla])
def test_instincts_loops_have_no_narrow_or_flat_access_and_leave_the_accumulators_in_place(kernel, target):
    loop = main_loop(kernel(target))
    assert count(loop, "v_mfma") >= 16
    assert [name for name in loop if re.match("ds_read_[ui]16|flat_|v_accvgpr|scratch_", name)] == []
    assert bool(count(loop, "ds_read_b64_tr_b16")) == (target == "gfx950")


@pytest.mark.parametrize("target", ["gfx1100", "gfx1201"])
@pytest.mark.parametrize("kernel", [prefill, decode])
def test_radeons_loops_multiply_with_wmma_and_have_no_narrow_or_flat_access(kernel, target):
    loop = main_loop(kernel(target))
    assert count(loop, "v_wmma") >= 16
    assert [name for name in loop if re.match("ds_load_[ui]16|flat_|scratch_", name)] == []


def test_gfx950s_prefill_takes_its_deeper_mfma():
    assert {name for name in main_loop(prefill("gfx950")) if "mfma" in name} == {"v_mfma_f32_16x16x32_bf16"}


def test_prefill_takes_few_instructions_per_mfma():
    """With the masking and the rescale, which most tiles skip."""
    loop = main_loop(prefill("gfx942"))
    assert len(loop) < 9 * count(loop, "v_mfma")


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "gfx1201"])
def test_decode_widens_the_chips_own_e4m3_with_its_conversion_instruction(target):
    spec = decode(target, TARGETS[target].widens_e4m3)
    pairs_per_lane = spec.tiles.keys * 128 // spec.target.warp_size
    assert count(main_loop(spec), "v_cvt_pk_f32_fp8") == pairs_per_lane
