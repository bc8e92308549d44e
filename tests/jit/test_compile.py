"""Every kernel builds for every target, with no GPU, within the chip's registers and shared memory."""

import itertools
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from cli.bench.mla import LATENT_DIM, MLA_SHAPES, ROPE_DIM
from cli.bench.mla_prolog import MLA_PROLOG_SHAPES, NOPE_DIM
from cli.bench.prefill import PREFILL_SHAPES
from rtc_attn import CompileError, SetupError
from rtc_attn.catalog import helper_specs
from rtc_attn.core.dtypes import FLOAT16S, QUANTIZED, Dtype
from rtc_attn.core.targets import TARGETS, find_target
from rtc_attn.jit.sources import Source, source_of
from rtc_attn.jit.spec import HelperSpec
from rtc_attn.ops.attention.backward.config import BackwardShape, backward_specs, bias_gradient_spec
from rtc_attn.ops.attention.decode import DecodeShape, decode_specs
from rtc_attn.ops.attention.prefill_config import RUN_TIME_MODS, PrefillShape, PrefillSpec, ScoreMods, prefill_specs
from rtc_attn.ops.convert import CONVERT_KERNEL
from rtc_attn.ops.mla.config import MAX_LATENT_DIM, MAX_ROPE_DIM, MlaShape, mla_spec, packed_shapes
from rtc_attn.ops.mla_prolog.project import NOPE_DIMS, ROPE_DIMS, WEIGHT_FORMATS, ProjectionShape
from rtc_attn.ops.select_keys.config import IndexerShape
from rtc_attn.ops.sparse_attention.launch import SparseShape
from rtc_attn.runtime.gpu import target_of
from tests.support import emulator
from tests.support.backends import make_backend
from tests.support.compiling import ONE_OF_A_KIND, assert_fits, compiled, needs_compiler

BENCHMARKED = [
    DecodeShape(Dtype.bf16, Dtype.bf16, 128, 128, 16, 4),
    DecodeShape(Dtype.bf16, Dtype.bf16, 64, 64, 16, 8),
    DecodeShape(Dtype.bf16, Dtype.fp8_e4m3, 128, 128, 16, 4),
    DecodeShape(Dtype.bf16, Dtype.int8, 128, 128, 16, 4),
]
AWKWARD = [
    DecodeShape(Dtype.fp16, Dtype.fp16, 512, 512, 53, 7),
    DecodeShape(Dtype.fp16, Dtype.fp8_e5m2fnuz, 80, 16, 1, 24),
]
AWKWARD_PREFILL = PrefillShape(Dtype.fp16, Dtype.fp8_e5m2fnuz, 80, 16)
BENCHMARKED_PREFILL = list(
    dict.fromkeys(PrefillShape(p.dtype, p.dtype, p.head_dim, p.v_dim) for p in PREFILL_SHAPES.values())
)
# For their last specs: e4m3 products where the chip has them, the widest heads, and a value query.
EXTREME_PREFILL = [
    PrefillShape(Dtype.fp8_e4m3, Dtype.fp8_e4m3, 208, 80),
    PrefillShape(Dtype.fp16, Dtype.fp16, 512, 512),
    PrefillShape(Dtype.bf16, Dtype.bf16, 64, 512),
]
# For their last specs, which are sparse and have every option. On Hopper the first two use wgmma.
AWKWARD_MLA = [
    MlaShape(Dtype.fp16, Dtype.fp8_e5m2fnuz, Dtype.fp16, 512, 24, 512),
    *packed_shapes(Dtype.fp16)["flashmla_584"],
    MlaShape(Dtype.fp16, Dtype.fp16, Dtype.int8, 504, 576, 504),
]
MAIN_TARGETS = [
    "sm_75",
    "sm_80",
    "sm_89",
    "sm_90a",
    "sm_100",
    "sm_120",
    "gfx90a",
    "gfx942",
    "gfx950",
    "gfx1100",
    "gfx1201",
]
# Each gets the same source as a main target, and comes out with the same registers or nearly so.
TWINS = {"sm_87": "sm_80", "sm_103": "sm_100", "sm_110": "sm_100", "sm_121": "sm_120", "gfx1200": "gfx1201"}
TWINS |= dict.fromkeys(("gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151"), "gfx1100")


def usual(shape, target):
    """In fp16, on a chip with no bf16."""
    names = [name for name in ("dtype", "kv_dtype", "rope_dtype") if getattr(shape, name, None) is Dtype.bf16]
    kept = {"rope_dtype"} if getattr(shape, "group_scales", None) else set()
    return replace(shape, **dict.fromkeys(set(names) - kept, TARGETS[target].default_float16))


def exhaustive_unless(is_always_built):
    return [] if is_always_built else [pytest.mark.exhaustive]


def on_main_targets(rows, name=str):
    """Each row for one target of each kind, and the last row for all. The other pairs need `--exhaustive`."""
    rows = list(rows)

    def case(target, row):
        marks = exhaustive_unless(target in ONE_OF_A_KIND or row is rows[-1])
        return pytest.param(target, row, id=f"{target}-{name(row)}", marks=marks)

    return pytest.mark.parametrize(("target", "row"), [case(target, row) for target in MAIN_TARGETS for row in rows])


@pytest.mark.parametrize("target", [name for name in TARGETS if name not in TWINS])
def test_benchmarked_decode_does_not_spill(target):
    for shape in BENCHMARKED:
        assert assert_fits(usual(shape, target).specs(TARGETS[target])[0]).spilled == 0, shape


@pytest.mark.parametrize("target", [pytest.param(t, marks=exhaustive_unless(t in ONE_OF_A_KIND)) for t in MAIN_TARGETS])
def test_helper_kernels_do_not_spill(target):
    for spec in helper_specs(TARGETS[target]):
        assert assert_fits(spec).spilled == 0, spec.label


@on_main_targets(BENCHMARKED_PREFILL, lambda s: f"{s.dtype}-{s.head_dim}-{s.v_dim}")
def test_benchmarked_prefill_does_not_spill(target, row):
    wide = replace(row, dtype=Dtype.bf16)  # which brings the e4m3 products along
    plain = [spec for spec in prefill_specs(TARGETS[target], usual(wide, target)) if spec.score_mods is ScoreMods.none]
    last = plain[-1]  # it multiplies e4m3 or has the most rows, where the chip can
    for spec in {last, replace(last, tile_m_192=False, short_tile=None)}:
        assert assert_fits(spec).spilled == 0, spec.label


@pytest.mark.parametrize("kv_dtype", [Dtype.fp8_e4m3, Dtype.int8], ids=str)
def test_hoppers_prefill_widens_a_cache_without_spilling(kv_dtype):
    spec = PrefillSpec(TARGETS["sm_90a"], PrefillShape(Dtype.bf16, kv_dtype, 128, 128), ScoreMods.none)
    assert assert_fits(spec).spilled == 0


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_benchmarked_masks_do_not_spill(target):
    spec = PrefillSpec(TARGETS[target], usual(BENCHMARKED_PREFILL[0], target), ScoreMods.none, masked=True)
    assert assert_fits(spec).spilled == 0


@pytest.mark.parametrize(
    ("target", "dims"),
    [
        *(("sm_90a", dims) for dims in ((64, 64), (128, 128), (192, 128), (256, 256))),
        *(
            pytest.param(t, (128, 128), marks=exhaustive_unless(t in ONE_OF_A_KIND))
            for t in MAIN_TARGETS
            if t != "sm_90a"
        ),
    ],
    ids=str,
)
def test_the_benchmarked_backward_pass_does_not_spill(target, dims):
    for spec in backward_specs(TARGETS[target], BackwardShape(TARGETS[target].default_float16, *dims), False):
        assert assert_fits(spec).spilled == 0, spec.label


@pytest.mark.parametrize("target", ONE_OF_A_KIND)
def test_the_backward_pass_with_every_option_fits(target):
    shape, chip = BackwardShape(Dtype.fp16, 72, 128, dropout=True), TARGETS[target]
    for spec in (*backward_specs(chip, shape, True), bias_gradient_spec(chip, shape), shape.specs(chip)[-1]):
        assert_fits(spec)


def test_the_tiles_of_every_allowed_backward_shape_fit_every_chip():
    sizes = range(8, 513, 8)
    for target, head_dim, v_dim in itertools.product(TARGETS.values(), sizes, sizes[::7]):
        for spec in BackwardShape(Dtype.fp16, head_dim, v_dim).specs(target):
            assert spec.shared_bytes <= target.shared_bytes
            assert spec.tiles.keys % (16 * target.mma_depth) == 0 or spec.kernel != "prefill"


@on_main_targets(MLA_SHAPES.values(), lambda row: next(name for name in MLA_SHAPES if MLA_SHAPES[name] is row))
def test_benchmarked_mla_does_not_spill(target, row):
    plain = MlaShape(Dtype.bf16, row.kv_dtype, row.kv_dtype, LATENT_DIM, ROPE_DIM, LATENT_DIM)
    (shape,) = packed_shapes(Dtype.bf16)[row.kv_format] if row.kv_format else [plain]
    group_rows = row.heads * (1 if row.topk else row.q_len)
    spec = mla_spec(TARGETS[target], usual(shape, target), group_rows, sparse=bool(row.topk))
    for form in {spec, spec.small_batch_spec or spec}:
        assert assert_fits(form).spilled == 0, form.label


@pytest.mark.parametrize("target", [pytest.param(t, marks=exhaustive_unless(t in ONE_OF_A_KIND)) for t in MAIN_TARGETS])
def test_the_benchmarked_sparse_kernels_do_not_spill(target):
    minimax = SparseShape.of(DecodeShape(Dtype.bf16, Dtype.bf16, 128, 128, 16, 16))
    for shape in (usual(minimax, target), IndexerShape(Dtype.fp8_e4m3, Dtype.fp8_e4m3, 128, 64)):
        assert assert_fits(shape.specs(TARGETS[target])[0]).spilled == 0, shape


def test_the_tiles_of_every_allowed_indexer_fit_every_chip():
    for target, dtype, heads in itertools.product(TARGETS.values(), (Dtype.fp16, Dtype.int8), (1, 64, 65)):
        for head_dim in range(16, 513, 16):
            specs = IndexerShape(Dtype.fp16, dtype, head_dim, heads).specs(target)
            assert 0 < max(spec.shared_bytes for spec in specs) <= target.shared_bytes


@on_main_targets(dict.fromkeys(row.layer.dtype for row in MLA_PROLOG_SHAPES.values()))
def test_benchmarked_projections_do_not_spill(target, row):
    """The 8-bit rows have few tokens, and so take the first tile. Most targets build only the up projection."""
    down = ProjectionShape(row, has_exponents=row is Dtype.fp8_e4m3)
    for shape in [replace(down, nope_dim=NOPE_DIM, rope_dim=ROPE_DIM), *[down] * (target in ONE_OF_A_KIND)]:
        specs = shape.specs(TARGETS[target])
        for spec in specs if row is Dtype.bf16 and target in ONE_OF_A_KIND else specs[:1]:
            assert assert_fits(spec).spilled == 0, spec.label


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("head_dim", "kv_dtype"), [(64, Dtype.fp8_e4m3), (128, Dtype.fp16), (128, Dtype.int8)], ids=str
)
def test_no_attention_kernel_spills_on_turing_with_heads_up_to_128(head_dim, kv_dtype):
    for spec in DecodeShape(Dtype.fp16, kv_dtype, head_dim, head_dim, 16, 4).specs(TARGETS["sm_75"]):
        assert assert_fits(spec).spilled == 0, spec.label


@pytest.mark.parametrize("target", ONE_OF_A_KIND)
def test_the_widest_projections_fit(target):
    for shape in (ProjectionShape(Dtype.bf16, False, 192, 32), ProjectionShape(Dtype.fp8_e4m3, False, 192, 64)):
        assert_fits(shape.specs(TARGETS[target])[-1])


def test_the_tiles_of_every_allowed_projection_fit_every_chip():
    heads = [(0, 0), *itertools.product(NOPE_DIMS, ROPE_DIMS)]
    for target, down, (nope_dim, rope_dim) in itertools.product(TARGETS.values(), WEIGHT_FORMATS.values(), heads):
        for spec in replace(down, nope_dim=nope_dim, rope_dim=rope_dim).specs(target):
            assert spec.stages >= 1, spec.label
            assert spec.shared_bytes <= target.shared_bytes, spec.label


@pytest.mark.parametrize("target", TWINS)
def test_a_twin_of_a_main_target_builds_the_same_source(target):
    assert replace(TARGETS[target], name=TWINS[target]) == TARGETS[TWINS[target]]
    assert assert_fits(BENCHMARKED[2].specs(TARGETS[target])[0]).spilled == 0  # it needs the most registers
    assert_fits(prefill_specs(TARGETS[target], AWKWARD_PREFILL)[-1])


@pytest.mark.parametrize("target", [name for name in TARGETS if name not in TWINS])
def test_awkward_shapes_with_every_option_fit(target):
    for shape in AWKWARD[0 if target in MAIN_TARGETS else 1 :]:
        assert_fits(decode_specs(TARGETS[target], shape)[-1])
    assert_fits(prefill_specs(TARGETS[target], AWKWARD_PREFILL)[-1])


@pytest.mark.parametrize("target", ONE_OF_A_KIND)
def test_unpaged_decode_and_extreme_prefill_fit(target):
    assert_fits(decode_specs(TARGETS[target], DecodeShape(Dtype.bf16, Dtype.bf16, 24, 40, 0, 3))[-1])
    for shape in EXTREME_PREFILL:
        assert_fits(prefill_specs(TARGETS[target], shape)[-1])


@pytest.mark.parametrize("shape", AWKWARD_MLA, ids=lambda s: f"{s.latent_dim}+{s.rope_dim}")
@pytest.mark.parametrize("target", ONE_OF_A_KIND)
def test_awkward_mla_with_every_option_fits(target, shape):
    assert_fits(shape.specs(TARGETS[target])[-1])


def test_the_tiles_of_every_allowed_shape_fit_every_chip():
    for target, dtype in itertools.product(TARGETS.values(), (*FLOAT16S, *QUANTIZED)):
        sizes = range(16 // dtype.itemsize, 513, 16 // dtype.itemsize)
        for head_dim, v_dim in itertools.product(sizes, sizes[::7]):
            for spec in DecodeShape(target.default_float16, dtype, head_dim, v_dim, 16, 1).specs(target):
                assert spec.warps >= 1
                assert spec.shared_bytes <= target.shared_bytes


@pytest.mark.parametrize("mods", [ScoreMods.none, *RUN_TIME_MODS], ids=lambda mods: mods.name)
def test_hopper_asks_for_all_the_shared_memory_that_fp8_prefill_declares(mods):
    """The header asserts it, and g++ reads that alone far sooner than NVRTC builds a kernel."""
    target = make_backend("emulated-sm_90a").gpu.chip.target
    for head_dim, v_dim in itertools.product((128, 256), range(16, 257, 16)):
        spec = PrefillSpec(target, PrefillShape(Dtype.fp8_e4m3, Dtype.fp8_e4m3, head_dim, v_dim), mods)
        header = '#include "attention/prefill/prefill_hopper_shared.cuh"'
        assert emulator.build(replace(source_of(spec), text=header), target)
        assert spec.shared_bytes <= target.shared_bytes


def test_the_tiles_of_every_allowed_mla_shape_fit_every_chip():
    latent_dims = (*range(8, MAX_LATENT_DIM, 56), MAX_LATENT_DIM)
    shapes = [
        MlaShape(Dtype.bf16, dtype, dtype, latent_dim, rope_dim, latent_dim)
        for dtype in (Dtype.bf16, Dtype.int8)
        for latent_dim, rope_dim in itertools.product(latent_dims, range(0, MAX_ROPE_DIM + 1, 8))
        if latent_dim * dtype.itemsize % 16 == rope_dim * dtype.itemsize % 16 == 0
    ]
    shapes += itertools.chain(*packed_shapes(Dtype.bf16).values())
    for target, shape in itertools.product(TARGETS.values(), shapes):
        for spec in usual(shape, target.name).specs(target):
            assert spec.constants()["kStages"] >= 1, spec.label
            assert spec.shared_bytes <= target.shared_bytes, spec.label


def has_illegal_copy(code):
    """Whether some LDGSTS has the operands [R + UR0], desc[UR1], which the GPU refuses."""
    tools = [path for folder in sys.path for path in Path(folder).glob("nvidia/*/bin/nvdisasm")]
    if not tools:
        pytest.skip("needs the nvidia-cuda-nvdisasm wheel")
    listing = subprocess.run([tools[0], "-c", code], capture_output=True, text=True, check=True).stdout
    assert "LDGSTS" in listing
    return "desc[UR1]" in listing


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90-warp", "sm_90a", "sm_100", "sm_120"])
def test_ptxas_encodes_the_streaming_copy_legally(target):
    for shape in BENCHMARKED:
        assert not has_illegal_copy(compiled(shape.specs(TARGETS[target])[0]).path)


ONE_STREAMING_COPY = """
#include "target/target.cuh"
extern "C" __global__ void copy(const char* source) {
  rtc::AsyncCopy<16, true>().start(rtc::shared_memory() + threadIdx.x * 16, source + threadIdx.x * 16, true);
}
"""


def test_ptxas_13_0_needs_the_workaround_for_the_streaming_copy(tmp_path):
    """Once no supported NVRTC does, `threadIdx.y` can leave AsyncCopy."""
    spec = BENCHMARKED[0].specs(TARGETS["sm_90a"])[0]
    compiler, source = needs_compiler(spec.target), replace(source_of(spec), text=ONE_STREAMING_COPY)
    if compiler.version != "NVRTC 13.0":
        pytest.skip("seen with NVRTC 13.0")
    bare = replace(source, headers={name: text.replace(" ^ threadIdx.y", "") for name, text in source.headers.items()})
    for form in (source, bare):
        (tmp_path / "copy.cubin").write_bytes(compiler.compile(form, spec.target).code)
        assert has_illegal_copy(tmp_path / "copy.cubin") == (form is bare)


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_a_compile_error_carries_the_compilers_message(target):
    with pytest.raises(CompileError, match=r"(?s)bad\.cu.*no_such_name"):
        needs_compiler(TARGETS[target]).compile(Source("bad.cu", "int x = no_such_name;", {}), TARGETS[target])


def test_hiprtc_cannot_take_the_process_down():
    unknown = replace(TARGETS["gfx942"], name="gfx9999")
    with pytest.raises(CompileError, match="gfx9999"):
        needs_compiler(unknown).compile(source_of(HelperSpec(unknown, CONVERT_KERNEL)), unknown)


def test_a_killed_hiprtc_is_not_blamed_on_the_architecture(monkeypatch):
    spec, run = HelperSpec(TARGETS["gfx942"], CONVERT_KERNEL), subprocess.run
    compiler = needs_compiler(spec.target)
    monkeypatch.setattr(subprocess, "run", lambda _, **options: run(["sh", "-c", "kill -9 $$"], **options))
    with pytest.raises(CompileError, match=r"killed while building .*convert\.cu, perhaps for lack of memory"):
        compiler.compile(source_of(spec), spec.target)


def test_a_device_is_known_by_its_properties(monkeypatch):
    monkeypatch.delenv("RTC_ATTN_WARP_LEVEL", raising=False)
    monkeypatch.delenv("RTC_ATTN_AS_TURING", raising=False)
    mi250 = {"major": 9, "minor": 0, "gcnArchName": b"gfx90a:sramecc+:xnack-"}
    assert target_of(mi250, is_hip=True).name == "gfx90a"
    assert target_of({"major": 9, "minor": 0}, is_hip=False).name == "sm_90a"
    assert target_of({"major": 12, "minor": 0}, is_hip=False).name == "sm_120"
    monkeypatch.setenv("RTC_ATTN_WARP_LEVEL", "1")
    assert target_of({"major": 9, "minor": 0}, is_hip=False) == replace(TARGETS["sm_80"], name="sm_90-warp")
    monkeypatch.setenv("RTC_ATTN_AS_TURING", "1")
    assert target_of({"major": 9, "minor": 0}, is_hip=False) == replace(TARGETS["sm_75"], name="sm_90-turing")
    assert target_of({"gcnArchName": "gfx1151"}, is_hip=True).warp_size == 32


def test_an_nvidia_chip_that_the_table_lacks_takes_the_warp_level_kernels_within_its_own_limits():
    target = target_of({"major": 8, "minor": 8, "sharedMemPerBlockOptin": 80 << 10}, is_hip=False)
    assert (target.name, target.shared_bytes, target.wgmma) == ("sm_88", 80 << 10, False)
    for spec in (decode_specs(target, BENCHMARKED[0])[0], prefill_specs(target, BENCHMARKED_PREFILL[0])[0]):
        assert assert_fits(spec).spilled == 0


def test_a_chip_has_one_target_however_it_is_spelled():
    assert [find_target(name).name for name in ("sm_90", "sm_90a", "sm_100a")] == ["sm_90a", "sm_90a", "sm_100"]


@pytest.mark.parametrize("name", ["sm_70", "gfx1030"])
def test_an_unsupported_gpu_is_told_which_are_supported(name):
    with pytest.raises(SetupError, match=f"not support .*{name}. It supports .*sm_80, .*gfx950"):
        find_target(name)
