"""What `rtc-attn compile` would build, against what calls pick. Nothing is compiled or run."""

import functools
import itertools
from dataclasses import astuple, replace

import numpy as np
import pytest

from rtc_attn import apply_rope, cache_slots, copy_kv, mla_prolog
from rtc_attn.catalog import helper_specs
from rtc_attn.compat.flash_attn import flash_attn_func
from rtc_attn.core.dtypes import FLOAT16S, Dtype, find_dtype
from rtc_attn.core.targets import TARGETS
from rtc_attn.jit.build import warm_command
from rtc_attn.jit.record import record
from rtc_attn.ops.attention.backward.config import BackwardShape, BackwardSpec
from rtc_attn.ops.attention.decode import DecodeShape, DecodeSpec
from rtc_attn.ops.attention.prefill_config import SINGLE_MODS, PrefillSpec
from rtc_attn.ops.mla.config import MlaShape, MlaSpec, packed_shapes
from rtc_attn.ops.mla_prolog.project import ProjectionSpec
from tests.support import (
    backward_cases,
    decode_cases,
    flash_cases,
    mla_cases,
    plain_rope,
    prefill_cases,
    prolog_cases,
    sparse_cases,
)
from tests.support.block_cases import Layer, PaddleLayer
from tests.support.commands import run_command
from tests.support.decode_cases import Inputs
from tests.support.oracle import BF16, E4M3, FP16, UINT8
from tests.support.picked_kernels import ARCHS, picked
from tests.support.prefill_cases import UnpagedInputs
from tests.support.records import PREFILL_RECORD, RECORD


def flags(case):
    kv_dtype = find_dtype(case.options.get("kv_format") or case.kv_dtype or case.dtype)
    q_dtype = find_dtype(case.dtype if case.dtype.itemsize > 1 else BF16)
    return (
        f"--dtype {q_dtype},{kv_dtype} --head-dim {case.dims[0]}/{case.dims[1]} "
        f"--block-size {case.block_size} --gqa-ratio {case.heads[0] // case.heads[1]}"
    ).split()


def test_a_shapes_flags_cover_its_paged_and_unpaged_calls(warmed):
    for case in decode_cases.CASES + prefill_cases.CASES + prefill_cases.FP8_CASES + prefill_cases.ONLY_UNPAGED:
        kinds = [Inputs] * (case not in prefill_cases.ONLY_UNPAGED) + [UnpagedInputs] * (case not in decode_cases.CASES)
        calls = [kind(case).run for kind in kinds]
        for arch in ARCHS:
            assert picked(arch, *calls) <= warmed("compile", "--warm", "--arch", arch, *flags(case)), case.name


def test_a_head_size_that_is_padded_builds_the_kernels_of_its_calls(warmed, tmp_path):
    for case in prefill_cases.PADDED_HEADS:
        built = warmed("compile", "--arch", "sm_90a", *flags(replace(case, block_size="none")))
        assert picked("sm_90a", UnpagedInputs(case).run) <= built, case.name

    (tmp_path / "config.json").write_text('{"hidden_size": 200, "num_attention_heads": 2, "num_key_value_heads": 1}')
    specs = picked("sm_90a", backward_cases.Inputs(backward_cases.wide((100, 100))).run)
    for heads in (["--config", tmp_path], ["--head-dim", 100, "--gqa-ratio", 2]):
        built = warmed("compile", "--arch", "sm_90a", "--backward", *heads)
        assert specs <= built
        assert {spec.shape.block_size for spec in built if isinstance(spec, DecodeSpec)} == {0}


def test_the_command_and_the_record_of_a_backward_call_cover_it(warmed, record_path):
    for case, arch in itertools.product(backward_cases.CASES, ARCHS):
        specs = picked(arch, backward_cases.Inputs(case).run)
        main = next(spec for spec in specs if isinstance(spec, BackwardSpec))
        command = [*warm_command(main).split()[1:], "--gqa-ratio", case.heads[0] // case.heads[1]]
        assert specs <= warmed(*command), case.name
        for spec in specs:
            record(spec)
        assert specs <= warmed("compile", "--from", record_path), case.name
        record_path.unlink()


def test_only_training_builds_the_backward_pass(warmed, tmp_path):
    (tmp_path / "config.json").write_text('{"hidden_size": 512, "num_attention_heads": 4, "dtype": "bfloat16"}')

    def backward_shapes(*flags):
        specs = warmed("compile", "--warm", "--arch", "sm_90a", "--config", tmp_path, *flags)
        return {spec.shape for spec in specs if isinstance(spec, BackwardSpec)}

    plain = BackwardShape(Dtype.bf16, 128, 128)
    assert backward_shapes() == set()
    assert backward_shapes("--backward") == {plain}
    assert backward_shapes("--dropout") == {plain, replace(plain, dropout=True)}
    assert "none was asked for" in run_command("compile", "--backward", "--mla", "--arch", "sm_90a", status=2)


@pytest.mark.parametrize("arch", ARCHS)
def test_the_command_and_the_record_of_a_sparse_call_cover_it(arch, warmed, record_path):
    calls = [sparse_cases.AttentionInputs(case).run for case in sparse_cases.ATTENTION[-6:]]
    calls += [sparse_cases.SelectionInputs(case).run for case in sparse_cases.SELECTION[:2]]
    for specs in (picked(arch, call) for call in calls):
        (main,) = (spec for spec in specs if spec.shape)
        assert specs <= warmed(*warm_command(main).split()[1:]), main.label
        record(main)
        assert specs <= warmed("compile", "--from", record_path), main.label
        record_path.unlink()


def test_the_command_and_the_record_of_an_mla_call_cover_it(warmed, record_path):
    for case in mla_cases.DENSE + mla_cases.SPARSE:
        call = mla_cases.inputs_of(case).run
        for arch in ARCHS:
            specs = picked(arch, call)
            (main,) = (spec for spec in specs if isinstance(spec, MlaSpec))
            assert specs <= warmed(*warm_command(main).split()[1:]), case.name
            record(main)
            assert specs <= warmed("compile", "--from", record_path), case.name
            record_path.unlink()


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("weights", range(len(prolog_cases.WEIGHT_MODES)))
def test_the_command_and_the_record_of_a_prolog_cover_any_number_of_tokens(arch, weights, warmed, record_path):
    def launched(tokens):
        a = prolog_cases.draw(weights, tokens, nope_dim=192, rope_dim=32)
        a |= {"kv_cache": np.zeros((1, 1, 544), BF16), "slots": [-1] * tokens, "q_dtype": "int8"}
        return picked(arch, lambda backend: mla_prolog(**{name: backend.put(x) for name, x in a.items()}))

    products = [spec for spec in launched(1) if isinstance(spec, ProjectionSpec)]
    for spec in products:
        record(spec)
    specs = launched(1) | launched(60) | launched(700)
    up, down = sorted(products, key=lambda spec: -spec.shape.nope_dim)
    assert specs <= warmed(*warm_command(up).split()[1:])
    assert down in warmed(*warm_command(down).split()[1:])
    assert specs <= warmed("compile", "--from", record_path)


def test_the_prolog_is_built_only_when_asked_for(warmed):
    built = functools.partial(warmed, "compile", "--warm", "--arch", "sm_80")
    assert not any(isinstance(spec, ProjectionSpec) for spec in built() | built("--mla"))
    prolog = built("--prolog", "128+64") - set(helper_specs(TARGETS["sm_80"]))
    assert {astuple(spec.shape) for spec in prolog} == {(Dtype.bf16, False, 0, 0), (Dtype.bf16, False, 128, 64)}
    assert built("--weight-dtype", "bf16") == built("--prolog", "128+64")
    for others in (["--mla"], ["--gqa-ratio", "2"]):
        assert built("--prolog", "128+64", *others) == prolog | built(*others)


@pytest.mark.parametrize("arch", ARCHS)
def test_the_defaults_cover_flash_attention_and_the_small_operations(arch, warmed):
    steps = [
        flash_cases.Step("", q_len=q_len, new=q_len, paged=paged, rotary=32, lengths=(9, 0, 31), **more)
        for q_len in (1, 3, 40, (40, 1, 2))
        for paged in (False, True)
        for more in ({}, {"dtype": FP16}, {"has_qv": True}, {"options": {"softcap": 5.0, "pack_gqa": False}})
    ]
    x, table = np.zeros((1, 50, 4, 128), BF16), np.zeros((1, 4), np.int32)
    calls = [
        *(lambda backend, step=step: flash_cases.StepInputs(step).run(backend) for step in steps),
        lambda backend: backend.call(flash_attn_func, x, x, x),
        lambda backend: backend.call(apply_rope, x, *plain_rope.tables(50, 32, BF16)),
        lambda backend: backend.call(cache_slots, table, table[:, 0], block_size=16),
    ]
    defaults = warmed("compile", "--warm", "--arch", arch)
    assert picked(arch, *calls) <= defaults
    masked = {spec for spec in defaults if isinstance(spec, PrefillSpec) and spec.masked}
    m192 = {spec for spec in defaults if isinstance(spec, PrefillSpec) and spec.tile_m_192}
    short = {spec for spec in defaults if isinstance(spec, PrefillSpec) and spec.short_tile}
    single = {spec for spec in defaults if isinstance(spec, PrefillSpec) and spec.score_mods in SINGLE_MODS}
    others = defaults - masked - m192 - short - single - set(helper_specs(TARGETS[arch]))
    assert len(others) <= 110  # at over a second each
    assert len(masked - single) == 3 * 4  # for two dtypes and two head sizes
    assert (len(m192), len(short), len(single)) == ((2, 2 * 3, 5 * 4) if TARGETS[arch].wgmma else (0, 0, 0))


@pytest.mark.parametrize("arch", ARCHS)
def test_a_caches_flags_cover_block_attention_and_moving_tokens(arch, warmed):
    def steps(backend):
        options, mask = {"kv_dtype": UINT8, "dynamic": True, "prefix": 2}, np.zeros((3, 1, 1, 30), BF16)
        ours, paddle = Layer(backend, **options), PaddleLayer(backend, **options)
        for counts in ((20, 1, 0), (1, 1, 1)):
            for bias in (None, mask):
                ours.call(ours.draw(sum(counts)), counts, bias=bias)
                paddle.call(paddle.draw(sum(counts)), counts, mask=bias, tgt_mask=bias)
        copy_kv(*ours.caches, [0], [1])

    flags = ("--dtype", "uint8_offset", "--head-dim", "64", "--gqa-ratio", "4")
    assert picked(arch, steps) <= warmed("compile", "--warm", "--arch", arch, *flags)


@pytest.mark.parametrize("arch", ARCHS)
def test_every_spec_is_built_by_its_command_and_from_its_record(arch, warmed, record_path):
    target = TARGETS[arch]
    shapes = [
        DecodeShape(dtype, kv_dtype, *dims, block_size, 3)
        for dtype in FLOAT16S
        for kv_dtype in (dtype, Dtype.fp8_e4m3, Dtype.uint8_offset)
        for dims, block_size in (((48, 512), 0), ((96, 96), 5))
    ]
    for dtype in FLOAT16S:
        parts = itertools.product((dtype, Dtype.fp8_e5m2, Dtype.int8), repeat=2)
        shapes += [MlaShape(dtype, latent, rope, 96, 576, 96) for latent, rope in parts]
        shapes += [MlaShape(dtype, latent, latent, 512, 0, 512) for latent in (dtype, Dtype.uint8_offset)]
        shapes += itertools.chain(*packed_shapes(dtype).values())
    specs = [spec for shape in shapes for spec in shape.specs(target)]
    prefill = [spec for spec in specs if isinstance(spec, PrefillSpec)]
    assert any(spec.value_query for spec in prefill)
    assert any(spec.shape.dtype is Dtype.fp8_e4m3 for spec in prefill) == target.wgmma
    for spec in specs + helper_specs(target):
        assert spec in warmed(*warm_command(spec).split()[1:])
        record(spec)
        assert spec in warmed("compile", "--from", record_path)
        record_path.unlink()


@pytest.mark.parametrize("arch", ARCHS)
def test_a_record_covers_other_lengths_and_other_targets(arch, warmed, tmp_path):
    (tmp_path / "decode").write_text(RECORD)
    (tmp_path / "prefill").write_text(PREFILL_RECORD)
    shape = {"dtype": FP16, "kv_dtype": E4M3, "dims": (32, 16), "block_size": 5, "heads": (16, 1)}
    short = decode_cases.Case("short", lengths=(90, 7), **shape)
    long = replace(short, q_len=70)
    calls = [Inputs(case).run for case in (short, long, replace(short, q_len=(70, 1), kv_scales="token"))]
    assert picked(arch, *calls) <= warmed("compile", "--from", tmp_path / "decode", "--arch", arch)
    fp8 = UnpagedInputs(prefill_cases.fp8(long))
    assert picked(arch, fp8.run) <= warmed("compile", "--warm", "--from", tmp_path / "prefill", "--arch", arch)


def test_a_record_of_prompts_covers_decoding(warmed, record_path):
    short = decode_cases.Case("short", lengths=(90, 7), block_size=11)
    for q_len in (70, 71):
        picked("sm_80", Inputs(replace(short, q_len=q_len)).run)
    assert len(record_path.read_text().splitlines()) == 1
    assert picked("sm_80", Inputs(short).run) <= warmed("compile", "--from", record_path)


def test_a_block_size_of_none_leaves_the_paged_kernels_out(warmed):
    specs = warmed("compile", "--arch", "sm_80", "--block-size", "none")
    assert {spec.shape.block_size for spec in specs if isinstance(spec, DecodeSpec)} == {0}


def test_mla_and_the_other_kernels_are_built_only_when_asked_for(warmed):
    built = functools.partial(warmed, "compile", "--warm", "--arch", "sm_80")
    assert not any(isinstance(spec, MlaSpec) for spec in built())
    mla = built("--mla") - set(helper_specs(TARGETS["sm_80"]))
    assert {spec.shape for spec in mla} == {MlaShape(dtype, dtype, dtype, 512, 64, 512) for dtype in FLOAT16S}
    assert built("--mla", "--head-dim", "192/128") == mla | built("--head-dim", "192/128")
    assert built("--mla-row", "512+64") == built("--mla")


def test_a_16_bit_rope_part_goes_with_a_q_of_its_type(warmed):
    specs = warmed("compile", "--arch", "sm_80", "--dtype", "int8", "--rope-dtype", "bf16")
    shapes = {spec.shape for spec in specs if isinstance(spec, MlaSpec)}
    assert shapes == {MlaShape(Dtype.bf16, Dtype.int8, Dtype.bf16, 512, 64, 512)}
