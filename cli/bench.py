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
from .peers import Calls, peers_for
from .timing import microseconds
from .workloads import ALLOWED_ERROR, SHAPES, Shape, Workload, relative_error

_HEADINGS = ("", "batch x length, heads, cache", "us", "GB/s", "no plan", "peer / us", "peers, us")
_ROW = "{:10} {:46} {:>7} {:>6} {:>8} {:>10}  {}"


def measure(shape: Shape) -> dict[str, Any]:
    work = Workload(shape)
    rows, expected = work.expected()

    def checked_time(calls: Calls, allowed: float) -> float:
        error = relative_error(calls[0](), rows, expected)
        if not error <= allowed:
            raise click.ClickException(f"wrong result for {shape}: relative error {error:.2g}")
        return microseconds(calls)

    planned, unplanned = (checked_time(work.calls(planned), ALLOWED_ERROR) for planned in (True, False))
    peers, failures = {}, {}
    for name, make_calls in peers_for(work).items():
        try:
            # A peer may round q and the weights to the cache's 8 bits.
            peers[name] = checked_time(make_calls(work), ALLOWED_ERROR * (16 if shape.kv_dtype.itemsize == 1 else 1))
        except Exception as error:  # a peer's failure must not cost our figures
            failures[name] = " ".join(str(error).split())[-200:]
    return {
        "description": str(shape),
        "block_size": shape.block_size,
        "us": planned,
        "us_without_plan": unplanned,
        "gb_per_s": shape.cache_bytes / planned / 1e3,
        "peers_us": peers,
        "peer_failures": failures,
        "fastest_peer_over_ours": min(peers.values()) / planned if peers else None,
    }


def _row(name: str, result: dict[str, Any]) -> str:
    peers = [f"{peer} {us:.1f}" for peer, us in result["peers_us"].items()]
    peers += [f"{peer} failed ({why})" for peer, why in result["peer_failures"].items()]
    ratio = result["fastest_peer_over_ours"]
    figures = (f"{result['us']:.1f}", f"{result['gb_per_s']:.0f}", f"{result['us_without_plan']:.1f}")
    return _ROW.format(name, result["description"], *figures, f"{ratio:.2f}" if ratio else "-", ", ".join(peers) or "-")


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([*SHAPES, "host"]))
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
        for name in names or (*SHAPES, "host"):
            if name == "host":
                report["host"] = measure_host_costs()
                print("\n".join(f"{'host':10} {label:46} {value:7.1f}" for label, value in report["host"].items()))
            else:
                report["shapes"][name] = measure(SHAPES[name])
                print(_row(name, report["shapes"][name]), flush=True)
            import_cupy().get_default_memory_pool().free_all_blocks()
    if as_json:
        click.echo(json.dumps(report, indent=2))
