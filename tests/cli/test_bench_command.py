"""`rtc-attn bench` as a whole: custom shapes, progress and plots."""

import json
import os
import resource
import sys

import pytest
from click.testing import CliRunner

from cli import bench, main
from cli.bench.custom_shapes import parse_shape
from cli.bench.decode import DECODE_SHAPES
from cli.bench.mla import MLA_SHAPES
from cli.bench.plot import rows_of
from cli.bench.prefill import PREFILL_SHAPES
from rtc_attn.core.targets import TARGETS, Chip

SMALL = "decode:2x50,heads=4/2,head_dim=32"
pytestmark = pytest.mark.usefixtures("h100")


def run(*arguments, status=0):
    result = CliRunner().invoke(main, ["bench", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def refusal(*arguments, status=2):
    output = run(*arguments, status=status).output
    assert "measuring" not in output
    return output


@pytest.fixture
def report(tmp_path):
    (tmp_path / "report.json").write_text(run(SMALL, "llama", "--json").stdout)
    return tmp_path / "report.json"


def test_the_defaults_are_those_of_the_standard_rows():
    assert parse_shape("decode:64x4096") == DECODE_SHAPES["D1"]
    assert parse_shape("prefill:4x4096,heads=16,head_dim=192/128") == PREFILL_SHAPES["P7"]
    assert parse_shape("mla:128x32768,q_len=2,topk=2048,dtype=flashmla_656") == MLA_SHAPES["M6"]


@pytest.mark.parametrize(
    "shape",
    [
        "decode:1x1,heads=1,head_dim=8,dtype=fp16,block_size=100",
        "decode:3x77,heads=6/2,head_dim=48,dtype=int8,block_size=5",
        "prefill:1x16,heads=2,head_dim=24/8,dtype=fp16,causal=0",
        "prefill:3x45,heads=4/1,head_dim=16,dtype=fp8_e4m3",
        "mla:3x70,heads=3,q_len=2,dtype=fp8_e4m3",
        "mla:2x70,heads=1,topk=70,dtype=flashmla_656",
    ],
)
def test_an_own_shape_is_checked_and_timed(shape):
    result = json.loads(run(shape, "--json").stdout)["shapes"][shape]
    assert (result["us"], result["description"]) == (10, str(parse_shape(shape)))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ("D9", "not one of D1, "),
        ("train:1x1", "it needs decode, prefill, backward or mla"),
        ("decode:64", "BATCHxLENGTH"),
        ("decode:0x16", "the batch is '0'"),
        ("decode:1x4k", "the length is '4k'"),
        ("decode:1x16,topk=4", "it takes heads, head_dim, dtype or block_size"),
        ("decode:1x16,heads=8,heads=4", "heads is given twice"),
        ("decode:1x16,heads=8/3", "a multiple of the KV heads"),
        ("decode:1x16,heads=8/", "heads is ''"),
        ("decode:1x16,head_dim=72,dtype=int8", "a multiple of 16"),
        ("prefill:1x8", "from 16 to"),
        ("prefill:1x16,dtype=int8", "it needs bf16, fp16 or fp8_e4m3"),
        ("mla:1x16,topk=17", "from 0 to 16"),
    ],
)
def test_a_bad_shape_names_its_wrong_part(shape, message):
    assert message in refusal(SMALL, shape)


@pytest.mark.parametrize(
    ("shape", "size"), [("decode:4096x8192", "128.1"), ("prefill:512x8192", "112.0"), ("mla:4096x32768", "145.6")]
)
def test_what_will_not_fit_is_refused_before_any_timing(shape, size):
    assert f"needs {size} GiB, and the GPU has 79.0 free" in refusal(SMALL, shape, status=1)


def test_progress_stays_out_of_the_table():
    result = run(SMALL, "llama")
    assert result.stderr == f"[1/2] measuring {SMALL}\n[2/2] measuring llama\n"
    assert [line[:10].strip() for line in result.stdout.splitlines()[2:]] == ["decode", "llama", ""]
    assert "900 tokens/s" in result.stdout


@pytest.mark.parametrize(
    ("target", "dtype", "limits"),
    [
        ("sm_90a", "bf16", {"gb_per_s": 3352, "tflop_per_s": 1071}),
        ("sm_90-warp", "fp8_e4m3", {"gb_per_s": 3352, "tflop_per_s": 2141}),
        ("sm_89", "bf16", {"gb_per_s": 3352}),
        ("gfx942", "bf16", {}),
    ],
)
def test_a_row_has_the_limits_that_are_known(h100, target, dtype, limits):
    h100.chip = Chip(TARGETS[target], 132)
    (result,) = json.loads(run(f"prefill:1x16,heads=1,dtype={dtype}", "--json").stdout)["shapes"].values()
    assert result["limits"] == pytest.approx(limits, abs=1)


def test_a_row_is_drawn_in_the_unit_that_limits_it():
    result = {"description": "", "us": 10, "peers_us": {"peer": 20}, "limits": {"gb_per_s": 3000, "tflop_per_s": 900}}
    shapes = {"M1": {"gb_per_s": 2900, "tflop_per_s": 90}, "M3": {"gb_per_s": 1400, "tflop_per_s": 600}}
    rows = rows_of({"gpu": "H100", "shapes": {name: result | rates for name, rates in shapes.items()}})
    assert [(row.unit, row.rates, row.limit) for row in rows] == [
        ("GB/s", {"rtc-attn": 2900, "peer": 1450}, 3000),
        ("TFLOP/s", {"rtc-attn": 600, "peer": 300}, 900),
    ]


def test_saved_reports_are_merged_and_drawn_with_no_gpu(report, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.delattr(bench, "current_gpu")
    other, plot = tmp_path / "other.json", tmp_path / "plot.svg"
    other.write_text(report.read_text().replace("H100", "H200"))
    run(SMALL, "--from", report, "--from", report, "--from", other, "--plot", plot)
    texts = (SMALL, "GB/s on H100", "GB/s on H200", "the memory bus's peak", "Llama")
    assert [plot.read_text().count(text) for text in texts] == [2, 1, 1, 2, 0]


def test_a_plot_that_cannot_be_made_is_refused_before_any_timing(report, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    plot = tmp_path / "plot.png"
    assert "needs to end in .png" in refusal(SMALL, "--plot", tmp_path / "plot.txt")
    assert "No such file" in refusal(SMALL, "--plot", tmp_path / "absent" / "plot.png")
    assert "does not draw host" in refusal("host", "--plot", plot)
    assert "--from needs --plot" in refusal("--from", report)
    assert "have no D1" in refusal("D1", "--from", report, "--plot", plot, status=1)
    for text in ("", "[]", '{"shapes": {"D1": {}}}', "[" * 100_000):
        report.write_text(text)
        assert "is no report" in refusal("--from", report, "--plot", plot, status=1)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "rtc-attn[plot]" in refusal(SMALL, "--plot", plot, status=1)
    assert not plot.exists()


def test_a_full_disk_leaves_the_old_plot_whole(report, tmp_path):
    pytest.importorskip("matplotlib")
    plot = tmp_path / "plot.svg"
    run("--from", report, "--plot", plot)
    old, limits = plot.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        results = [run("--from", report, "--plot", path, status=1) for path in (plot, tmp_path / "new.svg")]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert all("File too large" in result.stderr for result in results)
    assert (plot.read_bytes(), set(tmp_path.iterdir())) == (old, {report, plot})


def test_a_plot_keeps_the_link_and_the_mode_of_the_one_before(report, tmp_path):
    pytest.importorskip("matplotlib")
    link, plot = tmp_path / "latest.SVG", tmp_path / "plot"
    plot.touch(0o600)
    link.symlink_to(plot)
    run("--from", report, "--plot", link)
    assert (link.is_symlink(), plot.stat().st_mode & 0o777, "<svg" in plot.read_text()) == (True, 0o600, True)


def test_a_plot_replaces_only_a_regular_file(report, tmp_path):
    pytest.importorskip("matplotlib")
    os.mkfifo(tmp_path / "pipe.png")
    (tmp_path / "loop.png").symlink_to("loop.png")
    for name in ("pipe.png", "loop.png"):
        assert "is not a regular file" in refusal("--from", report, "--plot", tmp_path / name)


def test_a_failed_plot_costs_no_figure(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(bench, "draw", lambda rows, path: 1 / 0)
    result = run(SMALL, "--json", "--plot", tmp_path / "plot.png", status=1)
    assert json.loads(result.stdout)["shapes"][SMALL]["us"] == 10
    assert "was not drawn" in result.stderr


def test_calls_may_be_timed_back_to_back():
    report = json.loads(run(SMALL, "--back-to-back", "--json").stdout)
    assert (report["back_to_back"], report["shapes"][SMALL]["us"]) == (True, 8)
