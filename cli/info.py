"""`rtc-attn info`"""

from __future__ import annotations

import os
import platform
from collections.abc import Callable
from functools import partial

import click

from rtc_attn import SetupError, __version__
from rtc_attn.launch.targets import TARGETS
from rtc_attn.runtime import cache
from rtc_attn.runtime.compilers import compiler_for
from rtc_attn.runtime.gpu import device_count, gpu, import_cupy


def _describe_gpu(index: int) -> str:
    found = gpu(index)
    return f"{found.name}, {found.chip.target.name}, {found.chip.processors} processors, {found.memory_bytes >> 30} GiB"


def _describe_cache() -> str:
    folder = cache.directory()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    is_writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    return f"{folder}, {len(cache.entry_paths())} kernels{'' if is_writable else ', not writable'}"


def _show(label: str, describe: Callable[[], object]) -> bool:
    try:
        click.echo(f"{label:16} {describe()}")
    except SetupError as error:
        click.echo(f"{label:16} missing: {error}")
        return False
    return True


@click.command()
def info() -> None:
    """Show the devices, compilers and cache, and what is missing."""
    _show("rtc-attn", lambda: f"{__version__} on Python {platform.python_version()}")
    if _show("CuPy", lambda: import_cupy().__version__) and _show("GPUs", device_count):
        for index in range(device_count()):
            _show(f"GPU {index}", partial(_describe_gpu, index))
    _show("NVIDIA compiler", lambda: compiler_for(TARGETS["sm_80"]).version)
    _show("AMD compiler", lambda: compiler_for(TARGETS["gfx942"]).version)
    _show("Cache", _describe_cache)
    for name in sorted(name for name in os.environ if name.startswith("RTC_ATTN_")):
        click.echo(f"{'Setting':16} {name}={os.environ[name]}")
