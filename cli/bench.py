"""`rtc-attn bench`"""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import click

from rtc_attn import __version__
from rtc_attn.runtime.compilers import compiler_for
from rtc_attn.runtime.gpu import current_gpu, import_cupy

from .blocks import BLOCKS, Blocks
from .host_costs import measure_host_costs
from .latents import LATENTS, Latents, LatentShape
from .masks import MASKS, MaskedPrompts, MaskShape
from .peers import Calls, mask_peers, mla_peers_for, peers_for, prefill_peers_for, prolog_peers_for
from .prologs import PROLOGS, Prologs, PrologShape
from .prompts import PROMPTS, VARIANTS, Prompts, PromptShape
from .timing import microseconds, microseconds_in_turns
from .workloads import ALLOWED_ERROR, SHAPES, Shape, Workload, relative_error

Work = TypeVar("Work", MaskedPrompts, Prompts, Latents, Blocks, Prologs)

_HEADINGS = ("", "batch x length, heads, cache", "us", "rate", "no plan", "peer / us", "peers, us")
_ROW = "{:10} {:46} {:>7} {:>22} {:>8} {:>10}  {}"
_UNITS = {"gb_per_s": "GB/s", "tflop_per_s": "TFLOP/s"}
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


_MEASUREMENTS: dict[str, Callable[[], dict[str, Any]]] = {
    **{name: partial(measure, shape) for name, shape in SHAPES.items()},
    **{name: partial(measure_block, shape) for name, shape in BLOCKS.items()},
    **{name: partial(measure_prefill, shape) for name, shape in PROMPTS.items()},
    **{name: partial(measure_variant, shape) for name, shape in VARIANTS.items()},
    **{name: partial(measure_mask, shape) for name, shape in MASKS.items()},
    **{name: partial(measure_mla, shape) for name, shape in LATENTS.items()},
    **{name: partial(measure_prolog, shape) for name, shape in PROLOGS.items()},
}


def _row(name: str, result: dict[str, Any]) -> str:
    peers = [f"{peer} {us:.1f}" for peer, us in result["peers_us"].items()]
    peers += [f"{peer} failed ({why})" for peer, why in result["peer_failures"].items()]
    rates = ", ".join(f"{result[key]:.0f} {unit}" for key, unit in _UNITS.items() if key in result)
    unplanned, ratio = result.get("us_without_plan"), result["fastest_peer_over_ours"]
    figures = (f"{result['us']:.1f}", rates, f"{unplanned:.1f}" if unplanned else "-", f"{ratio:.2f}" if ratio else "-")
    return _ROW.format(name, result["description"], *figures, ", ".join(peers) or "-")


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([*_MEASUREMENTS, "host"]))
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object in place of the table.")
def bench(names: tuple[str, ...], as_json: bool) -> None:
    """Time the standard shapes, or those named, beside whichever peers are installed.

    FlashInfer builds its kernels on first use, which takes minutes.
    """
    gpu = current_gpu()
    target = gpu.chip.target
    report: dict[str, Any] = {"version": __version__, "gpu": gpu.name, "arch": target.name}
    report |= {"compiler": compiler_for(target).version, "shapes": {}}
    # With --json, the table and whatever the peers print go to stderr.
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        print(f"{gpu.name}, {target.name}, {report['compiler']}\n{_ROW.format(*_HEADINGS)}", flush=True)
        for name in names or (*_MEASUREMENTS, "host"):
            if name == "host":
                report["host"] = measure_host_costs()
                print("\n".join(f"{'host':10} {label:46} {value:7.1f}" for label, value in report["host"].items()))
            else:
                report["shapes"][name] = _MEASUREMENTS[name]()
                print(_row(name, report["shapes"][name]), flush=True)
            import_cupy().get_default_memory_pool().free_all_blocks()
    if as_json:
        click.echo(json.dumps(report, indent=2))
