"""NVRTC and hipRTC, and what they report of a kernel. Neither needs a GPU or a driver."""

import ctypes
import functools
import hashlib
import json
import re
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from rtc_attn.core.targets import Target, Vendor
from rtc_attn.errors import INSTALL_HINT, CompileError, SetupError
from rtc_attn.jit.cache import Entry
from rtc_attn.jit.compiler_api import call, compile_text
from rtc_attn.jit.sources import Source
from rtc_attn.jit.toolkits import dotted, find_hiprtc, find_nvrtc


@dataclass(frozen=True)
class Binary:
    code: bytes
    log: str


class Compiler(Protocol):
    version: str
    path: Path

    def options(self, target: Target) -> list[str]: ...
    def compile(self, source: Source, target: Target) -> Binary: ...


class Nvrtc:
    """Through ctypes: cuda.bindings would use whichever NVRTC the process happens to have loaded."""

    def __init__(self) -> None:
        _, self.path, builtins = find_nvrtc()
        try:
            ctypes.CDLL(str(builtins))  # NVRTC asks for it by name alone, and 13.0 does not look in its own folder
            self._library = ctypes.CDLL(str(self.path))
        except OSError as error:
            raise SetupError(f"NVRTC does not load ({error}). {INSTALL_HINT}") from error
        major, minor = ctypes.c_int(), ctypes.c_int()
        call(self._library, "nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self.release = (major.value, minor.value)
        self.version = f"NVRTC {dotted(self.release)}"

    def options(self, target: Target) -> list[str]:
        # From 12.9, NVRTC starts the driver to use a cache of its own, whose hits have no ptxas report.
        own_cache = ["--no-cache"] if self.release >= (12, 9) else []
        return [f"--gpu-architecture={target.arch}", "--std=c++17", "--ptxas-options=-v", *own_cache]

    def compile(self, source: Source, target: Target) -> Binary:
        if int(target.arch.removeprefix("sm_").removesuffix("a")) not in self._architectures():
            raise SetupError(f"{self.version} is too old to build for {target.name}. {INSTALL_HINT}")
        options = self.options(target)
        code, log = compile_text(self._library, "nvrtc", source.name, source.text, source.headers, options)
        if code is None:
            raise CompileError(f"{self.version} could not build {source.name} for {target.name}:\n{log}")
        return Binary(code, log)

    def _architectures(self) -> list[int]:
        count = ctypes.c_int()
        call(self._library, "nvrtcGetNumSupportedArchs", ctypes.byref(count))
        numbers = (ctypes.c_int * count.value)()
        call(self._library, "nvrtcGetSupportedArchs", numbers)
        return list(numbers)


class Hiprtc:
    """Compiles in a child process, because hipRTC aborts on what it cannot handle."""

    def __init__(self) -> None:
        self.path = find_hiprtc()
        # hiprtcVersion() does not change between ROCm releases. The library's full file name does.
        path = self.path.resolve()
        release = path.name.partition(".so.")[2]
        self.version = f"hipRTC {release if '.' in release else hashlib.sha256(path.read_bytes()).hexdigest()[:12]}"

    def options(self, target: Target) -> list[str]:
        return [f"--offload-arch={target.arch}", "-O3", "-std=c++17"]

    def compile(self, source: Source, target: Target) -> Binary:
        options = self.options(target)
        texts = {"name": source.name, "text": source.text, "headers": source.headers}
        request = {"library": str(self.path), "options": options, **texts}
        script = Path(__file__).with_name("compiler_api.py")
        child = subprocess.run([sys.executable, "-IS", script], input=json.dumps(request).encode(), capture_output=True)
        log = child.stderr.decode(errors="replace")
        if child.returncode == -signal.SIGKILL:
            raise CompileError(f"{self.version} was killed while building {source.name}, perhaps for lack of memory")
        if child.returncode < 0:
            raise CompileError(
                f"{self.version} crashed with signal {-child.returncode} while building {source.name} for "
                f"{target.name}. It does that for an architecture newer than itself: gfx950 needs ROCm 7.\n{log}"
            )
        if child.returncode:
            raise CompileError(f"{self.version} could not build {source.name} for {target.name}:\n{log}")
        return Binary(child.stdout, log)


nvrtc, hiprtc = functools.cache(Nvrtc), functools.cache(Hiprtc)


def compiler_for(target: Target) -> Compiler:
    return hiprtc() if target.vendor is Vendor.amd else nvrtc()


_PTXAS_REPORT = (r"Used (\d+) registers", r"(\d+) bytes stack frame", r"(\d+) bytes smem")
_AMD_METADATA = (b".vgpr_count", b".private_segment_fixed_size", b".group_segment_fixed_size")


class Resources(NamedTuple):
    registers: int
    spilled: int  # bytes
    static_shared_bytes: int


def resources_of(entry: Entry, target: Target) -> Resources:
    if target.vendor is Vendor.amd:
        return Resources(*(_packed_integer(entry.code, key) for key in _AMD_METADATA))
    matches = (re.search(pattern, entry.about["log"]) for pattern in _PTXAS_REPORT)
    return Resources(*(int(match[1]) if match else 0 for match in matches))  # ptxas leaves out a zero


def _packed_integer(code: bytes, key: bytes) -> int:
    """The value of a key in a MessagePack map: one byte below 128, or a tag from 0xcc and then 1, 2, 4 or 8 bytes."""
    at = code.index(bytes([0xA0 + len(key)]) + key) + 1 + len(key)
    return code[at] if code[at] < 0x80 else int.from_bytes(code[at + 1 : at + 1 + 2 ** (code[at] - 0xCC)], "big")
