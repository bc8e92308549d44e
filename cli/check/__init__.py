"""`rtc-attn check`"""

from __future__ import annotations

import platform
import time
from collections.abc import Callable
from functools import partial

import click
import numpy as np

from rtc_attn import __version__
from rtc_attn.core.targets import Target
from rtc_attn.jit.compilers import compiler_for
from rtc_attn.jit.toolkits import dotted
from rtc_attn.runtime import driver
from rtc_attn.runtime.gpu import CupyGpu, current_gpu, import_cupy

from ..bench.data import distance, to_device, to_host
from ..info import describe_gpu
from .cases import CASES, Arrays, Case
from .speeds import SPEEDS


class WrongResult(Exception):
    pass


def _heading(gpu: CupyGpu) -> str:
    """It has no paths, which may hold a user's name."""
    cuda = driver.cuda_release()
    software = [f"CuPy {import_cupy().__version__}", compiler_for(gpu.chip.target).version]
    software += [f"a driver for CUDA {dotted(cuda)}"] if cuda else []
    return (
        f"rtc-attn {__version__} on Python {platform.python_version()}, {platform.system()} {platform.machine()}\n"
        f"{describe_gpu(gpu)}\n{', '.join(software)}\nThe 16-bit type is {gpu.chip.target.default_float16}.\n"
    )


def _compare(case: Case, target: Target) -> str:
    if case.needs_bf16 and not target.multiplies_bf16:
        return "skipped: it needs bf16"
    expected = case.run(Arrays(np.asarray, target.default_float16, on_gpu=False))
    got = case.run(Arrays(to_device, target.default_float16, on_gpu=True))
    error = np.max([distance(to_host(x), exact.astype(np.float32)) for x, exact in zip(got, expected, strict=True)])
    if not error <= case.allowed_error:
        raise WrongResult(f"the error is {error:.4f}, and {case.allowed_error} is allowed")
    return f"ok, error {error:.4f}"


def _report(name: str, step: Callable[[], str]) -> bool:
    """The name comes first, so that it shows where a hang or a crash happened. No failure stops the later steps."""
    click.echo(f"{name:46} ", nl=False)
    try:
        click.echo(step())
    except Exception as error:
        lines = str(error).splitlines()
        click.echo("\n    ".join([f"FAILED with {type(error).__name__}", *lines[:12]]))
        return False
    return True


@click.command()
def check() -> None:
    """Hold every kernel family against the NumPy path on this GPU, and print a report for a bug tracker."""
    gpu, began = current_gpu(), time.perf_counter()
    target = gpu.chip.target
    click.echo(_heading(gpu))
    steps = {case.name: partial(_compare, case, target) for case in CASES}
    steps |= {name: partial(measure, target.default_float16) for name, measure in SPEEDS.items()}
    failed = [name for name, step in steps.items() if not _report(name, step)]
    if failed:
        raise click.ClickException(f"{len(failed)} of {len(steps)} steps failed. Please report all of this output.")
    click.echo(f"\nNo step failed. It took {time.perf_counter() - began:.0f} s.")
