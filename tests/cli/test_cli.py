import json
from dataclasses import replace

import pytest

from cli import main
from rtc_attn import CompileError
from rtc_attn.catalog import helper_specs, read_record
from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.targets import TARGETS
from rtc_attn.jit import build, cache
from rtc_attn.jit.record import record
from rtc_attn.jit.spec import HelperSpec
from rtc_attn.ops.attention.decode import DecodeShape
from rtc_attn.ops.attention.prefill_config import PrefillShape, prefill_specs
from rtc_attn.ops.attention.split_kv import MERGE_PIECES_KERNEL
from rtc_attn.ops.mla.config import MlaShape, packed_shapes
from rtc_attn.ops.mla_prolog.project import ProjectionShape
from tests.support.backends import only_cupy, why_no_gpu
from tests.support.commands import run_command, run_python
from tests.support.compiling import needs_compiler
from tests.support.internals import HIDE_COMPILERS
from tests.support.records import MLA_RECORD, PREFILL_RECORD, PROLOG_RECORD, RECORD, SHAPE

BROKEN_TEXT = json.dumps({"score": "score\ud800", "keep": None, "scalars": {}, "arrays": {}})


@pytest.mark.parametrize("arch", ["sm_80", "gfx942"])
def test_the_command_that_a_miss_prints_cures_it(arch, empty_cache, monkeypatch):
    """It builds a few of the command's kernels. That the command lists all of them is for test_warm.py to show."""
    target = TARGETS[arch]
    needs_compiler(target)
    monkeypatch.setenv("RTC_ATTN_NO_COMPILE", "1")
    decode, *others = replace(SHAPE, kv_dtype=Dtype.fp16).specs(target)
    specs = [decode, *(spec for spec in others if spec.label.endswith("dense masked")), helper_specs(target)[0]]
    all_specs = DecodeShape.specs
    monkeypatch.setattr(DecodeShape, "specs", lambda *args: [spec for spec in all_specs(*args) if spec in specs])
    monkeypatch.setattr("cli.compile.helper_specs", lambda target: helper_specs(target)[:1])
    with pytest.raises(CompileError) as miss:
        build.obtain(specs[0])
    command = str(miss.value).splitlines()[-1].split()[1:]
    output = run_command(*command)
    assert len(cache.entry_paths()) == 3
    assert "3 built" in output
    assert all(build.obtain(spec).code for spec in specs)
    assert "0 built in" in run_command(*command)

    listing = run_command("cache", "list")
    assert f"{arch:8} paged_decode q=fp16 kv=fp16 head_dim=32/16 block_size=5 gqa_ratio=16" in listing
    assert "q=fp16 kv=fp16 head_dim=32/16 score_mods=dense" in listing
    (empty_cache / "notes.txt").write_text("mine")
    assert "Removed 3 files" in run_command("cache", "clear")
    assert [path.name for path in empty_cache.iterdir()] == ["notes.txt"]


def test_the_format_of_a_record(record_path):
    needs_compiler(TARGETS["sm_90a"])
    hopper = TARGETS["sm_90a"]
    record(HelperSpec(hopper, MERGE_PIECES_KERNEL))
    build.obtain(SHAPE.specs(hopper)[0])
    record(prefill_specs(hopper, PrefillShape(Dtype.fp8_e4m3, Dtype.fp8_e4m3, 32, 16))[-1])
    record(MlaShape(Dtype.fp16, Dtype.int8, Dtype.fp16, 48, 24, 48).specs(TARGETS["sm_80"])[0])
    record(packed_shapes(Dtype.fp16)["flashmla_584"][0].specs(hopper)[-1])
    record(ProjectionShape(Dtype.fp8_e4m3, True, 128, 64).specs(hopper)[0])
    assert record_path.read_text() == RECORD + PREFILL_RECORD + MLA_RECORD + PROLOG_RECORD


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_record_is_read_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "specs").write_bytes((RECORD + "\n" + RECORD).replace("\n", "\r\n").encode(encoding))
    assert read_record(tmp_path / "specs") == [("sm_90a", None), ("sm_90a", SHAPE)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no specs"),
        (RECORD.replace("16}", "16,}"), "line 2: not a JSON object"),
        (RECORD + "checkpoint", "line 3: not a JSON object on one line (Expecting value, at 'checkpoint')"),
        (RECORD.replace("}\n", "},\n"), "line 1: not a JSON object"),
        (f"[{RECORD.splitlines()[0]}]", "line 1: not a JSON object on one line (Expecting value, at '[')"),
        (RECORD[:30], "lists no specs"),
        pytest.param(RECORD + "[" * 100_000, "line 3: nested too deeply", id="deep"),
        pytest.param(RECORD[:24] + "[" * 100_000, "line 1: nested too deeply", id="deep member"),
        pytest.param(RECORD.replace("32", "9" * 5000), "line 2: ", id="long number"),
        (RECORD.replace('"v_dim"', '"head_dim": 64, "v_dim"'), 'line 2: "head_dim" is given twice, as 32 and 64'),
        (RECORD.replace('"format": 1', '"format": true'), 'line 1: "format" is True'),
        (RECORD.replace("sm_90a", "sm_70"), "does not support the GPU architecture sm_70"),
        (RECORD.replace("16}", f'16, "variant": {BROKEN_TEXT}}}'), 'line 2: "variant" holds half of a surrogate pair'),
        (RECORD.replace('"format": 1', '"format": 2'), 'line 1: "format" is 2'),
        (RECORD.replace('"head_dim": 32', '"head_dim": 24'), 'line 2: "head_dim" is 24'),
        (RECORD.replace('"block_size": 5', '"block_size": null'), 'line 2: "block_size" is None'),
        (RECORD.replace("fp8_e4m3", "bf16"), "line 2: \"kv_dtype\" is 'bf16'"),
        (RECORD.replace('"block_size": 5', '"block_size": -1'), 'line 2: "block_size" is -1'),
        (RECORD.replace('"gqa_ratio": 16', '"gqa_ratio": 0'), 'line 2: "gqa_ratio" is 0'),
        (RECORD.replace("fp16", "fp8_e4m3"), "line 2: \"dtype\" is 'fp8_e4m3'"),
        (PREFILL_RECORD.replace('"kv_dtype": "fp8_e4m3"', '"kv_dtype": "int8"'), "line 1: \"kv_dtype\" is 'int8'"),
        (PREFILL_RECORD.replace("prefill_hopper", "sideways"), "line 1: \"kernel\" is 'sideways'"),
        (MLA_RECORD.replace('"latent_dim": 48', '"latent_dim": 40'), 'line 1: "latent_dim" is 40'),
        (MLA_RECORD.replace('"rope_dim": 24', '"rope_dim": 584'), 'line 1: "rope_dim" is 584'),
        (MLA_RECORD.replace('"rope_dim": 24', '"rope_dim": 0'), "line 1: \"rope_dtype\" is 'fp16'; it needs int8"),
        (MLA_RECORD.replace('"rope_dtype": "fp16"', '"rope_dtype": "bf16"'), "line 1: \"rope_dtype\" is 'bf16'"),
        (MLA_RECORD.replace('"v_dim": 48', '"v_dim": 32'), 'line 1: "v_dim" is 32'),
        (MLA_RECORD.replace('"none"', "[]"), 'line 1: "group_scales" is []; it needs none, floats, exponents or fine'),
        (MLA_RECORD.replace("exponents", "floats"), "line 2: \"group_scales\" is 'floats', but no packed row"),
        (PROLOG_RECORD.replace("fp8_e4m3", "int8"), 'line 1: "has_exponents" is True; it needs false'),
        (PROLOG_RECORD.replace("64", "0"), 'line 1: "nope_dim" and "rope_dim" are 128 and 0'),
    ],
)
def test_a_bad_record_is_refused_by_line(tmp_path, text, message):
    (tmp_path / "specs").write_text(text)
    (line,) = run_command("compile", "--from", tmp_path / "specs", status=2).splitlines()
    assert line.startswith(f"Error: {tmp_path / 'specs'}") and message in line


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("", "Say what to build"),
        ("--warm --arch sm_70", "It supports sm_75"),
        ("--warm --arch sm_75 --dtype bf16,int8", "which sm_75 cannot. Add fp16 to --dtype"),
        ("--arch sm_75 --prolog 128+64", "multiply bf16, which sm_75 cannot"),
        ("--warm --arch sm_90a --dtype fp32", "'fp32' is not one of fp16, bf16"),
        ("--warm --arch sm_90a --head-dim 64,100 --block-size 16", "for a paged cache, --head-dim is 100"),
        ("--warm --arch sm_90a --head-dim 64/513", "--head-dim is 513; it needs to be from 1 to 512"),
        ("--warm --arch sm_90a --block-size 0", "'0' is not an integer"),
        ("--mla --arch sm_90a --mla-row 576", "'576' is neither latent+rope widths"),
        ("--mla --arch sm_90a --mla-row 576+0", "the latent width of --mla-row is 576"),
        ("--mla --arch sm_90a --mla-row 64+8 --dtype int8", "the rope width of --mla-row is 8; int8 needs"),
        ("--mla --arch sm_90a --dtype fp16 --rope-dtype bf16", "--rope-dtype is bf16"),
        ("--mla --arch sm_90a --block-size 64", "MLA's kernels serve every block size"),
        ("--arch sm_90a --prolog 512+64", "'512+64' is not one of the nope+rope head sizes 64+32"),
        ("--arch sm_90a --weight-dtype fp16", "'fp16' is not one of bf16, int8, fp8_e4m3 or mxfp8"),
        ("--from nowhere.jsonl", "does not exist"),
    ],
)
def test_bad_compile_options_build_nothing(args, message, empty_cache):
    assert message in run_command("compile", *args.split(), status=2)
    assert not empty_cache.exists()


def test_warming_an_unwritable_cache_fails(empty_cache, monkeypatch):
    needs_compiler(TARGETS["sm_80"])
    monkeypatch.setattr(DecodeShape, "specs", lambda *args: [])  # the small kernels fail sooner
    empty_cache.write_text("a file in the way")
    assert "Cannot write to" in run_command("compile", "--warm", "--arch", "sm_80", "--head-dim", 8, "-j", 1, status=1)


def test_a_path_that_is_not_text_is_still_printed(tmp_path, monkeypatch):
    monkeypatch.setenv("RTC_ATTN_CACHE_DIR", f"{tmp_path}/caf\udce9")
    assert run_command("cache", "list") == f"0 kernels in {tmp_path}/caf\\udce9\n"


def test_the_help_lists_every_command():
    commands = run_command("--help").partition("Commands:")[2]
    assert all(f"\n  {name} " in commands for name in ("bench", "cache", "check", "compile", "demo", "info"))
    assert "No such command" in run_command("warm", status=2)


def test_demo():
    output = run_command("demo")
    assert "largest error" in output
    assert "GB/s" in output
    assert "TFLOP/s" in output
    if why_no_gpu():
        needs_compiler(TARGETS["sm_90a"])
        assert "With no GPU" in output
        assert "Compiled the same kernels for sm_90a" in output
        assert "prefill_hopper" in output


def test_info(empty_cache):
    output = run_command("info")
    assert f"{empty_cache}, 0 kernels" in output
    assert ("missing: " + why_no_gpu() if why_no_gpu() else "GPU 0") in output


@pytest.mark.parametrize("command", ["bench", "compile --warm"])
def test_a_missing_gpu_is_one_message(command):
    if not why_no_gpu():
        pytest.skip("there is a GPU")
    assert why_no_gpu() in run_command(*command.split(), status=1)


@only_cupy
def test_bench_prints_json(gpu, monkeypatch, capsys):
    monkeypatch.setattr("cli.bench.peers.importlib.util.find_spec", lambda name: None)
    monkeypatch.setattr("cli.timing.ROUNDS", 1)
    main(["bench", "D6", "M4", "--json"], standalone_mode=False)
    decode, mla = json.loads(capsys.readouterr().out)["shapes"].values()
    assert decode["gb_per_s"] == pytest.approx(2**25 / decode["us"] / 1e3)
    assert mla["tflop_per_s"] == pytest.approx(2 * 4 * 16 * 32768 * 1088 / mla["us"] / 1e6)
    assert mla["us_without_plan"] > 0


def test_with_nothing_optional_installed_the_demo_runs_and_gives_the_install_line():
    hide = f"import sys; sys.modules.update(cupy=None, torch=None); {HIDE_COMPILERS}"
    output = run_python("-c", f"{hide}; from cli import main; main(['demo'])")
    assert "CuPy is not installed" in output
    assert "largest error" in output
    assert "NVRTC is missing" in output
    assert 'pip install "rtc-attn[cuda13]"' in output


def test_importing_the_package_imports_no_gpu_library():
    code = "import sys, rtc_attn.compat; print({'cupy', 'torch', 'cuda'} & set(sys.modules))"
    assert run_python("-c", code) == "set()\n"
