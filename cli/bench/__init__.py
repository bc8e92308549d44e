"""`rtc-attn bench`"""

from __future__ import annotations

import contextlib
import gc
import json
import sys
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from rtc_attn import __version__
from rtc_attn.core.files import read_text
from rtc_attn.errors import listed
from rtc_attn.jit.compilers import compiler_for
from rtc_attn.runtime.gpu import current_gpu, import_cupy

from .backward import BackwardWorkload
from .block import BlockWorkload
from .custom_shapes import DEFAULTS, parse_shape
from .decode import DecodeWorkload
from .host import measure_host_costs
from .llama import measure_generation, measure_training
from .masks import MaskWorkload
from .mla import MlaWorkload
from .mla_prolog import MlaPrologWorkload
from .model_calls import ModelCallWorkload
from .plot import UNITS, Row, check_can_draw, draw, rows_of
from .prefill import PrefillWorkload, VariantWorkload
from .roofline import free_bytes, peak_rates
from .serving import ServingWorkload
from .sparse import SelectionWorkload, SparseWorkload
from .sweeps import SWEEPS
from .workload import Workload, brief_reason, measure

_Kind = type[Workload[Any]]

# Every kind of row, in the order of the table.
WORKLOADS: list[_Kind] = [
    DecodeWorkload,
    BlockWorkload,
    PrefillWorkload,
    VariantWorkload,
    MaskWorkload,
    ModelCallWorkload,
    BackwardWorkload,
    MlaWorkload,
    MlaPrologWorkload,
    SelectionWorkload,
    SparseWorkload,
    ServingWorkload,  # last, since importing vLLM changes torch.compile, which other rows' peers use
]
_CUSTOM_KINDS: dict[str, _Kind] = {
    "decode": DecodeWorkload,
    "prefill": PrefillWorkload,
    "backward": BackwardWorkload,
    "mla": MlaWorkload,
}
_STANDARD_ROWS = {name: workload for workload in WORKLOADS for name in workload.standard_shapes}
_MODEL_ROWS = ("llama", "training")
_NAMES = (*_STANDARD_ROWS, "host", *_MODEL_ROWS)
_SETS = {"serving": list(ServingWorkload.standard_shapes), "models": list(ModelCallWorkload.standard_shapes), **SWEEPS}

_HEADINGS = ("", "batch x length, heads, cache", "us", "rate", "no plan", "peer / us", "peers, us")
_ROW = "{:10} {:46} {:>7} {:>22} {:>8} {:>10}  {}"
MAX_REPORT_BYTES = 16 << 20


def format_row(name: str, result: dict[str, Any]) -> str:
    peers = [f"{peer} {us:.1f}" for peer, us in result["peers_us"].items()]
    peers += [f"{peer} failed ({why})" for peer, why in result["peer_failures"].items()]
    rates = ", ".join(f"{result[key]:.0f} {unit}" for key, unit in UNITS.items() if key in result)
    if "us_deterministic" in result:
        peers.append(f"ours if deterministic {result['us_deterministic']:.1f}")
    unplanned, ratio = result.get("us_without_plan"), result["fastest_peer_over_ours"]
    figures = (f"{result['us']:.1f}", rates, f"{unplanned:.1f}" if unplanned else "-", f"{ratio:.2f}" if ratio else "-")
    return _ROW.format(name, result["description"], *figures, ", ".join(peers) or "-")


def _model_rows(name: str, result: dict[str, Any]) -> Iterator[str]:
    yield f"{name:10} {result['description']}"
    for case, rates in result["tokens_per_s"].items():
        ours, peer = rates["rtc_attn"], rates["sdpa"]
        notes = f"SDPA {peer:.0f} tokens/s"
        if peaks := result.get("peak_gib", {}).get(case):
            notes += f"; at most {peaks['rtc_attn']:.1f} GiB, and with SDPA {peaks['sdpa']:.1f}"
        yield _ROW.format("", case, "-", f"{ours:.0f} tokens/s", "-", f"{ours / peer:.2f}", notes)


def _workload(name: str) -> Workload[Any]:
    if workload := _STANDARD_ROWS.get(name):
        return workload(workload.standard_shapes[name])
    return _CUSTOM_KINDS[name.partition(":")[0]](parse_shape(name))


def _check_names(ctx: click.Context, param: click.Parameter, names: tuple[str, ...]) -> tuple[str, ...]:
    names = tuple(row for name in names for row in _SETS.get(name, [name]))
    for name in (name for name in names if name not in _NAMES):
        if ":" not in name:
            known = listed((*_NAMES, *_SETS))
            raise click.BadParameter(f"{name!r} is no shape like decode:64x4096, and not one of {known}")
        try:
            parse_shape(name)
        except ValueError as error:
            raise click.BadParameter(f"in {name!r}, {error}") from None
    return names


def _check_can_run(name: str) -> None:
    if name in _MODEL_ROWS and not all(map(find_spec, ("torch", "transformers"))):
        raise click.ClickException(f"{name} needs PyTorch and transformers")
    if name not in _NAMES and (needed := parse_shape(name).device_bytes) > (free := free_bytes()):
        raise click.ClickException(f"{name} needs {needed / 2**30:,.1f} GiB, and the GPU has {free / 2**30:,.1f} free")


@contextlib.contextmanager
def _progress(text: str) -> Iterator[None]:
    """On a terminal, a line that is erased at the end."""
    is_terminal = sys.stderr.isatty()
    click.echo(text, err=True, nl=not is_terminal)
    try:
        yield
    finally:
        if is_terminal:
            click.echo("\r\033[K", err=True, nl=False)


def _add_row(name: str, report: dict[str, Any]) -> str:
    """Measure it, and return its lines of the table."""
    if name == "host":
        report["host"] = measure_host_costs()
        return "\n".join(f"{'host':10} {label:46} {value:7.1f}" for label, value in report["host"].items())
    if name in _MODEL_ROWS:
        report[name] = measure_generation() if name == "llama" else measure_training()
        return "\n".join(_model_rows(name, report[name]))
    try:
        work = _workload(name)
        result = report["shapes"][name] = measure(work, report["back_to_back"]) | {
            "limits": peak_rates(work.uses_fp8_mma)
        }
    except MemoryError as error:
        raise click.ClickException(f"{name} ran out of memory: {error}") from error
    return format_row(name.partition(":")[0], result)


def _run(names: tuple[str, ...], back_to_back: bool) -> dict[str, Any]:
    gpu = current_gpu()
    for name in names:
        _check_can_run(name)
    target = gpu.chip.target
    report: dict[str, Any] = {"version": __version__, "gpu": gpu.name, "arch": target.name}
    report |= {"compiler": compiler_for(target).version, "back_to_back": back_to_back, "shapes": {}}
    print(f"{gpu.name}, {target.name}, {report['compiler']}\n{_ROW.format(*_HEADINGS)}", flush=True)
    for number, name in enumerate(names, 1):
        with _progress(f"[{number}/{len(names)}] measuring {name}"):
            try:
                lines = _add_row(name, report)
            except TypeError as error:
                if target.multiplies_bf16:
                    raise
                advice = "Try decode:64x4096,dtype=fp16 and prefill:4x4096,dtype=fp16."
                raise click.ClickException(f"{name} cannot run: {error}. {advice}") from None
        print(lines, flush=True)
        gc.collect()  # which lets go of what the timed graphs held
        import_cupy().get_default_memory_pool().free_all_blocks()
    return report


def _saved_rows(paths: tuple[Path, ...], names: tuple[str, ...]) -> list[Row]:
    rows: list[Row] = []
    for path in paths:
        try:
            rows += rows_of(json.loads(read_text(path, MAX_REPORT_BYTES, "a report")))
        except (ArithmeticError, AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            why = f"{type(error).__name__}: {error}"
            raise click.ClickException(f"{path} is no report of `rtc-attn bench --json` ({why})") from None
    if absent := [name for name in names if name not in {row.name for row in rows}]:
        raise click.ClickException(f"the reports have no {listed(absent)} to draw")
    if not rows:
        raise click.ClickException("the reports have no row to draw")
    return [row for name in names for row in rows if row.name == name] or rows


def _help() -> str:
    kinds = (f"  {kind}:64x4096," + ",".join(map("=".join, settings.items())) for kind, settings in DEFAULTS.items())
    shapes = "\n".join(
        ["\b", "Your own shape is KIND:BATCHxLENGTH, then any settings. These are the defaults:", *kinds]
    )
    named = f"llama and training run only if they are named, and so do the sets {', '.join(SWEEPS)}."
    sets = "serving stands for the S rows, and models for the W rows."
    return f"The standard rows are {', '.join(_NAMES)}. {sets} {named}\n\n{shapes}"


@click.command(epilog=_help())
@click.argument("names", nargs=-1, metavar="[ROW]...", callback=_check_names)
@click.option("--back-to-back", is_flag=True, help="Run no small kernel between the calls, so that they may overlap.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object in place of the table.")
@click.option(
    "--plot", type=click.Path(dir_okay=False, path_type=Path), help="Draw the figures to a .png, .svg or .pdf."
)
@click.option(
    "--from",
    "saved",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Time nothing, and plot this output of --json. It may be repeated.",
)
def bench(
    names: tuple[str, ...], back_to_back: bool, as_json: bool, plot: Path | None, saved: tuple[Path, ...]
) -> None:
    """Time the standard shapes, those named or your own, beside whichever peers are installed.

    As in a model, a small kernel runs before each call, and its time is included.
    FlashInfer builds its kernels on first use, which takes minutes.
    """
    if saved and (as_json or not plot):
        raise click.UsageError("--from needs --plot, and takes no --json")
    if plot:
        if set(names) == {"host"}:
            raise click.UsageError("--plot does not draw host; name another row too")
        try:
            check_can_draw(plot)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--plot") from None
    if saved:
        rows: Iterable[Row] = _saved_rows(saved, names)
    else:
        # With --json, the table and whatever the peers print go to stderr.
        with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
            report = _run(names or (*_STANDARD_ROWS, "host"), back_to_back)
        if as_json:
            click.echo(json.dumps(report, indent=2))
        rows = rows_of(report)
    if plot:  # last, so that a failure costs no figure
        try:
            draw(rows, plot)
        except Exception as error:
            raise click.ClickException(f"{plot} was not drawn: {brief_reason(error)}") from error
