"""Where CUDA's and ROCm's libraries are installed.

A compiler is chosen by the files on disk alone. Neither the libraries that a process has loaded nor the driver have a
say, so a cache that is warmed without PyTorch or a GPU has the keys that the server will ask for.
"""

import ctypes
import glob
import os
import platform
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from rtc_attn.errors import INSTALL_HINT, SetupError

OLDEST_NVRTC = (12, 4)  # the first with __maxnreg__
ROCM_MAJOR = 7  # which CuPy's wheel is built for

_CUDA_WHEELS = ("nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib")
_ROCM_WHEELS = ("torch/lib", "_rocm_sdk_core/lib")
_SYSTEM_FOLDERS = (
    "/usr/local/cuda/lib64",
    "/usr/local/cuda-*/lib64",
    "/opt/cuda/lib64",
    "/opt/rocm/lib",
    "/opt/rocm-*/lib",
    "/usr/lib64",
    f"/usr/lib/{platform.machine()}-linux-gnu",
)


class NvrtcFiles(NamedTuple):
    release: tuple[int, int]
    library: Path
    builtins: Path


def _files(folders: Iterable[str | Path], *patterns: str) -> list[Path]:
    """The matches in each folder in turn, as absolute paths and without broken links."""
    paths = (
        Path(folder, name).absolute()
        for folder in folders
        for pattern in patterns
        for name in sorted(glob.glob(pattern, root_dir=folder), reverse=True)
    )
    return [path for path in paths if os.path.exists(path)]


def _named_by(*variables: str) -> list[Path]:
    return _files(filter(None, map(os.environ.get, variables)), "lib64", "lib")


def _search_path(wheels: tuple[str, ...], *variables: str) -> list[Path]:
    """pip's folders, this Python's own, those under each variable's path, LD_LIBRARY_PATH's and the system's."""
    loader_path = map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")))
    environment = _files([sys.prefix], "lib")  # of conda's, which need not be activated
    return [
        *_files(sys.path, *wheels),
        *environment,
        *_named_by(*variables),
        *loader_path,
        *_files(["/"], *_SYSTEM_FOLDERS),
    ]


def _is_installed(distribution: str) -> bool:
    import importlib.metadata  # slow to import, and calls on the CPU never need it

    return any(importlib.metadata.distributions(name=distribution))


def has_cupy_for_rocm() -> bool:
    return _is_installed(f"cupy-rocm-{ROCM_MAJOR}-0")


def find_nvrtc() -> NvrtcFiles:
    """The first that is recent enough, preferably of CuPy's major version: the user chose that to suit the driver."""
    found = []
    # The name of its library of built-ins tells an NVRTC's release, with no need to load it.
    for builtins in _files(_search_path(_CUDA_WHEELS, "CONDA_PREFIX", "CUDA_PATH", "CUDA_HOME"), "libnvrtc-builtins*"):
        if release := re.fullmatch(r"libnvrtc-builtins\.so\.(\d+)\.(\d+)", builtins.name):
            for library in _files([builtins.parent], f"libnvrtc.so.{release[1]}*"):
                found.append(NvrtcFiles((int(release[1]), int(release[2])), library, builtins))
    if not found:
        raise SetupError(f"NVRTC is missing. {INSTALL_HINT}")
    usable = [files for files in found if files.release >= OLDEST_NVRTC]
    if not usable:
        raise SetupError(
            f"{found[0].library} is NVRTC {dotted(found[0].release)}, and rtc-attn needs {dotted(OLDEST_NVRTC)} or "
            f"later. {INSTALL_HINT}"
        )
    return next((files for files in usable if _is_installed(f"cupy-cuda{files.release[0]}x")), usable[0])


def find_hiprtc() -> Path:
    """The one that the user names, or else the first, preferably of the ROCm that CuPy runs on."""
    if named := _files(_named_by("ROCM_PATH", "ROCM_HOME"), "libhiprtc.so*"):
        return named[0]
    found = _files(_search_path(_ROCM_WHEELS, "CONDA_PREFIX"), "libhiprtc.so*")
    if not found:
        raise SetupError(
            f"hipRTC is missing: there is no libhiprtc.so. Install ROCm {ROCM_MAJOR} and set ROCM_PATH to its folder, "
            "or to compile without a GPU: conda install -c conda-forge hip-runtime-amd"
        )
    return next(filter(_suits_cupy, found), found[0])


def _suits_cupy(hiprtc: Path) -> bool:
    """By the soname inside it, because PyTorch's wheel drops the versions from its file names."""
    return f"libhiprtc.so.{ROCM_MAJOR}\0".encode() in hiprtc.read_bytes()


def load_rocm_from_wheels() -> None:
    """Load what CuPy for ROCm links to from the ROCm that pip installed, if there is one and no other is loaded.

    CuPy looks only in the system's folders. There it would find nothing, or a second runtime beside PyTorch's.
    """
    hiprtc = next(filter(_suits_cupy, _files(_files(sys.path, *_ROCM_WHEELS), "libhiprtc.so*")), None)
    if not (hiprtc and has_cupy_for_rocm()):
        return
    runtimes = _files([hiprtc.parent], "libamdhip64.so*")
    if _is_loaded(f"libamdhip64.so.{ROCM_MAJOR}") and not any(_is_loaded(str(path)) for path in runtimes):
        return
    folders = [hiprtc.parent, *_files(sys.path, "_rocm_sdk_libraries*/lib")]
    for name in ("amdhip64", "rocfft", "roctracer64"):
        for path in _files(folders, f"lib{name}.so*")[:1]:
            ctypes.CDLL(str(path))


def _is_loaded(library: str) -> bool:
    try:
        ctypes.CDLL(library, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def dotted(release: tuple[int, int]) -> str:
    return f"{release[0]}.{release[1]}"
