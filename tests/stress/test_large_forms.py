"""On Hopper a call's size picks between two kernels, for prefill and for MLA of few heads.

The other tests' inputs are small. Here they also go to the kernels of large calls.
"""

from dataclasses import replace

import numpy as np
import pytest

import rtc_attn
from rtc_attn import Kernels
from tests.support import decode_cases, mla_cases, prefill_cases
from tests.support.arrays import noise
from tests.support.backends import ON_GPU
from tests.support.internals import forget_loaded_kernels
from tests.support.programs import program_of
from tests.support.random_families import failure_of


def on_gpu_or_named(cases, *names):
    assert {case.name for case in cases} >= set(names)
    runs = [pytest.param("cupy", case, id=f"cupy-{case.name}", marks=pytest.mark.gpu) for case in cases]
    runs += [pytest.param("emulated-sm_90a", c, id=f"emulated-{c.name}") for c in cases if c.name in names]
    return pytest.mark.parametrize(("hopper", "case"), runs, indirect=["hopper"])


def labels_of(function, *args):
    return " ".join(kernel.label for kernel in Kernels.of_call(function, *args))


def fits_tile_m_192(case):
    needs_score_mods = case.arrays.keys() - {"sinks"} or "softcap" in case.options
    is_scaled_by_token = "token" in (case.kv_scales, case.q_scales)
    is_ruled_out = "batch_invariant" in case.options or case.options.get("max_seqlen_q") == 1  # which decodes
    return max(case.dims) <= 128 and not (case.kv_dtype or needs_score_mods or is_scaled_by_token or is_ruled_out)


TILE_M_192_CASES = [replace(case, dims=(128, 128)) for case in prefill_cases.CASES if fits_tile_m_192(case)]


@pytest.mark.parametrize("kind", [decode_cases.Inputs, prefill_cases.UnpagedInputs], ids=["paged", "unpaged"])
@on_gpu_or_named(TILE_M_192_CASES, "llama", "gqa 7 and block 53", "packed with window and padding", "block 24")
def test_prefill_with_tile_m_192(hopper, as_if_large, case, kind):
    assert " tile_m_192" in labels_of(kind(case).run_into_junk_and_check, hopper)


@on_gpu_or_named([case for case in mla_cases.DENSE if case.heads[0] <= 16], "one long sequence", "three splits")
def test_few_heads_of_mla(hopper, as_if_large, case):
    mla_cases.Inputs(case).run_into_junk_and_check(hopper)


@pytest.mark.parametrize("hopper", ON_GPU[:1], indirect=True)
@pytest.mark.parametrize("family", ["prefill_128", "prefill_128_fp16", "prefill_128_e4m3", "prefill_fp16_72", "mla"])
def test_random_cases(hopper, as_if_large, family):
    assert [failure for seed in range(20) if (failure := failure_of(hopper, family, seed))] == []


def prefill_of(batch, length, kv_heads=8, **options):
    keys = (batch, length, kv_heads, 128)
    return program_of("sm_90a", "attention", {"causal": True, **options}, q=(batch, length, 32, 128), k=keys, v=keys)


def mla_of(batch, length, q_len=1, **options):
    shapes = {"q": (batch, q_len, 16, 576), "kv_cache": (9, 64, 576), "block_table": (batch, length // 64)}
    return program_of("sm_90a", "mla_attention", {"v_dim": 512, "scale": 0.1, **options}, seq_lens=(batch,), **shapes)


def main_spec(program):
    (spec,) = (launch.spec for launch in program.launches if launch.spec.kernel.startswith(("prefill", "mla")))
    return spec


def test_tile_m_192_is_for_many_work_tiles_with_many_keys():
    assert all(main_spec(program).tile_m_192 for program in (prefill_of(1, 8192), prefill_of(16, 1024)))
    others = prefill_of(1, 1024), prefill_of(512, 128), prefill_of(4, 2048, 32), prefill_of(1, 8192, window=(128, 0))
    assert not any(main_spec(program).tile_m_192 for program in (*others, prefill_of(1, 8192, chunk=128)))


def test_many_short_packed_prompts_do_not_get_tile_m_192():
    shapes = {"q": (32 * 256, 32, 128), "k": (32 * 256, 4, 128), "v": (32 * 256, 4, 128)}
    assert not main_spec(
        program_of("sm_90a", "attention", {}, **shapes, cu_seqlens_q=(33,), cu_seqlens_k=(33,))
    ).tile_m_192


def test_several_tokens_of_mla_load_the_kernel_for_one():
    assert main_spec(mla_of(1, 256)) in mla_of(1, 256, q_len=2).alternatives


def decode_of(batch, length):
    pages = (9, 16, 8, 128)
    shapes = {"q": (batch, 32, 128), "k_cache": pages, "v_cache": pages, "block_table": (batch, length // 16)}
    return program_of("sm_90a", "paged_attention", {"layout": "NHD", "kv_format": None}, seq_lens=(batch,), **shapes)


def launched_by(program):
    return {launch.spec for launch in program.launches}


@pytest.mark.parametrize("make", [decode_of, mla_of])
def test_a_call_too_short_to_split_loads_the_merge(make):
    short, long = make(1, 64), make(1, 8192)
    assert "merge_pieces" in {spec.kernel for spec in launched_by(long) - launched_by(short)}
    assert launched_by(long) <= launched_by(short) | set(short.alternatives)


@pytest.mark.parametrize("make", [prefill_of, mla_of])
def test_a_call_of_any_size_loads_the_kernels_of_all_others(make):
    small, large = make(1, 256), make(64, 8192)
    assert main_spec(small) != main_spec(large)
    assert set(small.alternatives) & set(large.alternatives) == {main_spec(small), main_spec(large)}


@pytest.mark.parametrize("make", [prefill_of, mla_of])
def test_with_batch_invariant_no_size_picks_the_kernel(make):
    assert main_spec(make(1, 256, batch_invariant=True)) == main_spec(make(64, 8192, batch_invariant=True))


@pytest.mark.parametrize("hopper", ON_GPU[:1], indirect=True)
def test_after_a_small_call_a_large_one_compiles_nothing(hopper, unprepared, empty_cache, monkeypatch):
    def attend(length):
        q, keys = noise(0, 1, length, 32, 128), noise(1, 1, length, 8, 128)
        return labels_of(lambda: hopper.call(rtc_attn.attention, q, keys, keys, seq_lens_k=np.array([length])))

    forget_loaded_kernels(monkeypatch, hopper.gpu)
    assert " tile_m_192" not in attend(64)
    monkeypatch.setenv("RTC_ATTN_NO_COMPILE", "1")
    assert " tile_m_192" in attend(4096)
