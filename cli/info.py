"""`rtc-attn info`"""

from __future__ import annotations

import os
import platform
from collections.abc import Callable
from functools import partial

import click

from rtc_attn import SetupError, __version__
from rtc_attn.core.targets import Vendor
from rtc_attn.jit import cache
from rtc_attn.jit.compilers import Compiler, hiprtc, nvrtc
from rtc_attn.jit.toolkits import dotted
from rtc_attn.runtime import driver
from rtc_attn.runtime.gpu import CupyGpu, device_count, gpu, import_cupy


def describe_gpu(found: CupyGpu) -> str:
    unit = (
        "SMs" if found.chip.target.vendor is Vendor.nvidia else "CUs" if found.chip.target.warp_size == 64 else "WGPs"
    )
    sizes = f"{found.chip.num_sms} {unit}, {found.memory_bytes >> 30} GiB"
    return f"{found.name}, {found.chip.target.name}, {sizes}, PDL {'on' if found.uses_pdl else 'off'}"


def _describe_gpu_at(index: int) -> str:
    return describe_gpu(gpu(index))


def _describe_driver() -> str:
    release = driver.cuda_release()
    return f"supports CUDA {dotted(release)}" if release else "none"


def _describe_compiler(compiler: Compiler) -> str:
    return f"{compiler.version}, {compiler.path}"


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
    """Show the driver, devices, compilers and cache, and what is missing."""
    _show("rtc-attn", lambda: f"{__version__} on Python {platform.python_version()}")
    _show("NVIDIA driver", _describe_driver)
    if _show("CuPy", lambda: import_cupy().__version__):
        if (runtime := import_cupy().cuda.runtime).is_hip:
            _show("HIP runtime", lambda: driver.hip_runtime_of(runtime))
        if _show("GPUs", device_count):
            for index in range(device_count()):
                _show(f"GPU {index}", partial(_describe_gpu_at, index))
    _show("NVIDIA compiler", lambda: _describe_compiler(nvrtc()))
    _show("AMD compiler", lambda: _describe_compiler(hiprtc()))
    _show("Cache", _describe_cache)
    for name in sorted(name for name in os.environ if name.startswith("RTC_ATTN_")):
        click.echo(f"{'Setting':16} {name}={os.environ[name]}")
