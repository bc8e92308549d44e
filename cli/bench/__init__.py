"""`rtc-attn bench`"""

from __future__ import annotations

import contextlib
import gc
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import click

from rtc_attn import __version__
from rtc_attn.core.files import read_text
from rtc_attn.errors import listed
from rtc_attn.jit.compilers import compiler_for
from rtc_attn.runtime.gpu import current_gpu, import_cupy

from ..timing import microseconds, microseconds_in_turns
from .block import BLOCKS, Blocks
from .custom_shapes import DEFAULTS, parse_shape
from .decode import ALLOWED_ERROR, SHAPES, Shape, Workload, relative_error
from .host import measure_host_costs
from .llama import measure_generation
from .masks import MASKS, MaskedPrompts, MaskShape
from .mla import LATENTS, Latents, LatentShape
from .mla_prolog import PROLOGS, Prologs, PrologShape
from .peers import Calls, mask_peers, mla_peers_for, peers_for, prefill_peers_for, prolog_peers_for
from .plot import UNITS, Row, check_can_draw, draw, rows_of
from .prefill import PROMPTS, VARIANTS, Prompts, PromptShape
from .roofline import free_bytes, peak_rates
from .sweeps import NEIGHBOURS

Work = TypeVar("Work", MaskedPrompts, Prompts, Latents, Blocks, Prologs)

_HEADINGS = ("", "batch x length, heads, cache", "us", "rate", "no plan", "peer / us", "peers, us")
_ROW = "{:10} {:46} {:>7} {:>22} {:>8} {:>10}  {}"
MAX_REPORT_BYTES = 16 << 20
EIGHT_BIT_ALLOWANCE = 16  # times the error, where q and the weights may be rounded to 8 bits


def _check(shape: object, error: float, allowed: float) -> None:
    if not error <= allowed:
        raise click.ClickException(f"wrong result for {shape}: relative error {error:.2g}")


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())[-200:]


def _comparison(shape: object, ours: float, peers: dict[str, float], failures: dict[str, str]) -> dict[str, Any]:
    ratio = min(peers.values()) / ours if peers else None
    return {
        "description": str(shape),
        "us": ours,
        "peers_us": peers,
        "peer_failures": failures,
        "fastest_peer_over_ours": ratio,
    }


def measure(shape: Shape) -> dict[str, Any]:
    work = Workload(shape)
    rows, expected = work.expected()

    def checked_time(calls: Calls, allowed: float) -> float:
        _check(shape, relative_error(calls[0](), rows, expected), allowed)
        return microseconds(calls)

    planned, unplanned = (checked_time(work.calls(planned), ALLOWED_ERROR) for planned in (True, False))
    peers, failures = {}, {}
    allowance = EIGHT_BIT_ALLOWANCE if shape.kv_dtype.itemsize == 1 else 1
    for name, make_calls in peers_for(work).items():
        try:
            peers[name] = checked_time(make_calls(work), ALLOWED_ERROR * allowance)
        except Exception as error:  # a peer's failure must not cost our figures
            failures[name] = _reason(error)
    return _comparison(shape, planned, peers, failures) | {
        "block_size": shape.block_size,
        "us_without_plan": unplanned,
        "gb_per_s": shape.cache_bytes / planned / 1e3,
    }


def _in_turns(
    work: Work, ours: dict[str, Calls], peers: dict[str, Callable[[Work], Calls]], allowed: float
) -> tuple[dict[str, float], dict[str, str]]:
    """The times of our calls and the peers', each checked first, and why any peer has none."""

    def checked(calls: Calls) -> Calls:
        _check(work.shape, work.relative_error(calls[0]()), allowed)
        return calls

    rivals, failures = {name: checked(calls) for name, calls in ours.items()}, {}
    for name, make_calls in peers.items():
        try:
            rivals[name] = checked(make_calls(work))
        except Exception as error:
            failures[name] = _reason(error)
    return microseconds_in_turns({**rivals}), failures


def measure_prefill(shape: PromptShape) -> dict[str, Any]:
    work = Prompts(shape)
    allowance = EIGHT_BIT_ALLOWANCE if shape.dtype.itemsize == 1 else 1
    times, failures = _in_turns(work, {"ours": work.calls()}, prefill_peers_for(work), ALLOWED_ERROR * allowance)
    ours = times.pop("ours")
    return _comparison(shape, ours, times, failures) | {"tflop_per_s": shape.flops / ours / 1e6}


def measure_variant(shape: PromptShape) -> dict[str, Any]:
    """The peer is our own soft cap. A wide cap barely moves these scores, so the variant is first checked with 1."""
    tight = Prompts(replace(shape, softcap=1.0))
    _check(tight.shape, tight.relative_error(tight.variant_calls()[0]()), ALLOWED_ERROR)
    work = Prompts(shape)
    times, _ = _in_turns(work, {"ours": work.variant_calls(), "built-in softcap": work.calls()}, {}, ALLOWED_ERROR)
    ours = times.pop("ours")
    return _comparison(shape, ours, times, {}) | {"tflop_per_s": shape.flops / ours / 1e6}


def measure_mask(shape: MaskShape) -> dict[str, Any]:
    work = MaskedPrompts(shape)
    times, failures = _in_turns(work, {"ours": work.calls(mask=shape.mask())}, mask_peers(), ALLOWED_ERROR)
    ours = times.pop("ours")
    return _comparison(shape, ours, times, failures) | {"tflop_per_s": shape.flops / ours / 1e6}


def measure_mla(shape: LatentShape) -> dict[str, Any]:
    work = Latents(shape)
    calls = {"us": work.calls(planned=True)} | ({} if shape.topk else {"us_without_plan": work.calls(planned=False)})
    times, failures = _in_turns(work, calls, mla_peers_for(work), ALLOWED_ERROR)
    ours = {name: times.pop(name) for name in calls}
    rates = {"gb_per_s": shape.moved_bytes / ours["us"] / 1e3, "tflop_per_s": shape.flops / ours["us"] / 1e6}
    return _comparison(shape, ours["us"], times, failures) | ours | rates


def measure_block(shape: Shape) -> dict[str, Any]:
    """The peer is our own attention, without the steps around it. Neither has a plan."""
    work = Blocks(shape)
    times, _ = _in_turns(work, {"ours": work.calls(), "paged_attention": work.plain_calls()}, {}, ALLOWED_ERROR)
    ours = times.pop("ours")
    return _comparison(shape, ours, times, {}) | {
        "block_size": shape.block_size,
        "us_over_paged_attention": ours - times["paged_attention"],
        "gb_per_s": shape.cache_bytes / ours / 1e3,
    }


def measure_prolog(shape: PrologShape) -> dict[str, Any]:
    work = Prologs(shape)
    times, failures = _in_turns(work, {"ours": work.calls()}, prolog_peers_for(work), ALLOWED_ERROR)
    ours = times.pop("ours")
    rates = {"gb_per_s": shape.weight_bytes / ours / 1e3, "tflop_per_s": shape.flops / ours / 1e6}
    return _comparison(shape, ours, times, failures) | rates


_MEASUREMENTS: dict[str, partial[dict[str, Any]]] = {
    **{name: partial(measure, shape) for name, shape in SHAPES.items()},
    **{name: partial(measure_block, shape) for name, shape in BLOCKS.items()},
    **{name: partial(measure_prefill, shape) for name, shape in PROMPTS.items()},
    **{name: partial(measure_variant, shape) for name, shape in VARIANTS.items()},
    **{name: partial(measure_mask, shape) for name, shape in MASKS.items()},
    **{name: partial(measure_mla, shape) for name, shape in LATENTS.items()},
    **{name: partial(measure_prolog, shape) for name, shape in PROLOGS.items()},
}
_OWN_MEASURES: dict[type, Callable[[Any], dict[str, Any]]] = {
    Shape: measure,
    PromptShape: measure_prefill,
    LatentShape: measure_mla,
}
_NAMES = (*_MEASUREMENTS, "host", "llama")


def _row(name: str, result: dict[str, Any]) -> str:
    peers = [f"{peer} {us:.1f}" for peer, us in result["peers_us"].items()]
    peers += [f"{peer} failed ({why})" for peer, why in result["peer_failures"].items()]
    rates = ", ".join(f"{result[key]:.0f} {unit}" for key, unit in UNITS.items() if key in result)
    unplanned, ratio = result.get("us_without_plan"), result["fastest_peer_over_ours"]
    figures = (f"{result['us']:.1f}", rates, f"{unplanned:.1f}" if unplanned else "-", f"{ratio:.2f}" if ratio else "-")
    return _ROW.format(name, result["description"], *figures, ", ".join(peers) or "-")


def _generation_rows(result: dict[str, Any]) -> Iterator[str]:
    yield f"{'llama':10} {result['description']}"
    for case, rates in result["tokens_per_s"].items():
        ours, peer = rates["rtc_attn"], rates["sdpa"]
        figures = ("-", f"{ours:.0f} tokens/s", "-", f"{ours / peer:.2f}", f"SDPA {peer:.0f} tokens/s")
        yield _ROW.format("", case, *figures)


def _measurement(name: str) -> partial[dict[str, Any]]:
    if name in _MEASUREMENTS:
        return _MEASUREMENTS[name]
    shape = parse_shape(name)
    return partial(_OWN_MEASURES[type(shape)], shape)


def _check_names(ctx: click.Context, param: click.Parameter, names: tuple[str, ...]) -> tuple[str, ...]:
    names = tuple(row for name in names for row in NEIGHBOURS.get(name, [name]))
    for name in (name for name in names if name not in _NAMES):
        if ":" not in name:
            known = listed((*_NAMES, *NEIGHBOURS))
            raise click.BadParameter(f"{name!r} is no shape like decode:64x4096, and not one of {known}")
        try:
            parse_shape(name)
        except ValueError as error:
            raise click.BadParameter(f"in {name!r}, {error}") from None
    return names


def _check_can_run(name: str) -> None:
    if name == "llama" and not all(map(find_spec, ("torch", "transformers"))):
        raise click.ClickException("llama needs PyTorch and transformers")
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
    if name == "llama":
        report["llama"] = measure_generation()
        return "\n".join(_generation_rows(report["llama"]))
    measurement = _measurement(name)
    (shape,) = measurement.args
    limits = peak_rates(is_fp8=isinstance(shape, PromptShape) and shape.dtype.itemsize == 1)
    try:
        result = report["shapes"][name] = measurement() | {"limits": limits}
    except MemoryError as error:
        raise click.ClickException(f"{name} ran out of memory: {error}") from error
    return _row(name.partition(":")[0], result)


def _run(names: tuple[str, ...]) -> dict[str, Any]:
    gpu = current_gpu()
    for name in names:
        _check_can_run(name)
    target = gpu.chip.target
    report: dict[str, Any] = {"version": __version__, "gpu": gpu.name, "arch": target.name}
    report |= {"compiler": compiler_for(target).version, "shapes": {}}
    print(f"{gpu.name}, {target.name}, {report['compiler']}\n{_ROW.format(*_HEADINGS)}", flush=True)
    for number, name in enumerate(names, 1):
        with _progress(f"[{number}/{len(names)}] measuring {name}"):
            lines = _add_row(name, report)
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
    named = f"llama runs only if it is named, and so do the sets {', '.join(NEIGHBOURS)}."
    return f"The standard rows are {', '.join(_NAMES)}. {named}\n\n{shapes}"


@click.command(epilog=_help())
@click.argument("names", nargs=-1, metavar="[ROW]...", callback=_check_names)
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
def bench(names: tuple[str, ...], as_json: bool, plot: Path | None, saved: tuple[Path, ...]) -> None:
    """Time the standard shapes, those named or your own, beside whichever peers are installed.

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
            report = _run(names or (*_MEASUREMENTS, "host"))
        if as_json:
            click.echo(json.dumps(report, indent=2))
        rows = rows_of(report)
    if plot:  # last, so that a failure costs no figure
        try:
            draw(rows, plot)
        except Exception as error:
            raise click.ClickException(f"{plot} was not drawn: {_reason(error)}") from error
