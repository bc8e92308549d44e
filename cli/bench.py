"""`rtc-attn bench`"""

from __future__ import annotations

import contextlib
import json
import sys
from typing import Any

import click

from rtc_attn import __version__
from rtc_attn.runtime.compilers import compiler_for
from rtc_attn.runtime.gpu import current_gpu, import_cupy

from .host_costs import measure_host_costs
from .peers import Calls, peers_for, prefill_peers_for
from .prompts import PROMPTS, Prompts, PromptShape
from .timing import microseconds, microseconds_in_turns
from .workloads import ALLOWED_ERROR, SHAPES, Shape, Workload, relative_error

_HEADINGS = ("", "batch x length, heads, cache", "us", "rate", "no plan", "peer / us", "peers, us")
_ROW = "{:10} {:46} {:>7} {:>12} {:>8} {:>10}  {}"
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


def measure_prefill(shape: PromptShape) -> dict[str, Any]:
    work = Prompts(shape)

    def checked(calls: Calls) -> Calls:
        allowance = EIGHT_BIT_ALLOWANCE if shape.dtype.itemsize == 1 else 1
        _check(shape, work.relative_error(calls[0]()), ALLOWED_ERROR * allowance)
        return calls

    rivals, failures = {"ours": checked(work.calls())}, {}
    for name, make_calls in prefill_peers_for(work).items():
        try:
            rivals[name] = checked(make_calls(work))
        except Exception as error:
            failures[name] = _reason(error)
    times = microseconds_in_turns({**rivals})
    ours = times.pop("ours")
    return _comparison(shape, ours, times, failures) | {"tflop_per_s": shape.flops / ours / 1e6}


def _row(name: str, result: dict[str, Any]) -> str:
    peers = [f"{peer} {us:.1f}" for peer, us in result["peers_us"].items()]
    peers += [f"{peer} failed ({why})" for peer, why in result["peer_failures"].items()]
    ratio = result["fastest_peer_over_ours"]
    if "gb_per_s" in result:
        figures = (f"{result['us']:.1f}", f"{result['gb_per_s']:.0f} GB/s", f"{result['us_without_plan']:.1f}")
    else:
        figures = (f"{result['us']:.1f}", f"{result['tflop_per_s']:.0f} TFLOP/s", "-")
    return _ROW.format(name, result["description"], *figures, f"{ratio:.2f}" if ratio else "-", ", ".join(peers) or "-")


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([*SHAPES, *PROMPTS, "host"]))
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
        for name in names or (*SHAPES, *PROMPTS, "host"):
            if name == "host":
                report["host"] = measure_host_costs()
                print("\n".join(f"{'host':10} {label:46} {value:7.1f}" for label, value in report["host"].items()))
            else:
                report["shapes"][name] = measure(SHAPES[name]) if name in SHAPES else measure_prefill(PROMPTS[name])
                print(_row(name, report["shapes"][name]), flush=True)
            import_cupy().get_default_memory_pool().free_all_blocks()
    if as_json:
        click.echo(json.dumps(report, indent=2))
