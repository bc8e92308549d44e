"""The text that a spec compiles from: one kernel file and every header that it reaches.

Headers under "generated/" have no file. One that has the path of a Python module, such as "generated/ops/rope.cuh",
declares that module's structs, enums and KERNEL_CONSTANTS. The others describe the spec and its target.
"""

import enum
import functools
import importlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.targets import Target
from rtc_attn.jit.spec import Spec
from rtc_attn.jit.structs import declare_constants, declare_module

_PACKAGE = Path(__file__).resolve().parent.parent
# Inside the package when it is installed from a wheel, and beside it in a checkout.
ROOT = next(folder for folder in (_PACKAGE / "kernel_src", _PACKAGE.parent / "kernel_src") if folder.is_dir())
_INCLUDE = re.compile(r'#include "(?<![^\n]#include ")([^"]+)"')  # at a line's start; "^" would make the search slow


@dataclass(frozen=True)
class Source:
    name: str
    text: str
    headers: dict[str, str]


def source_of(spec: Spec) -> Source:
    generated = _target_headers(spec.target) | {"generated/spec.cuh": _spec_header(spec)} | spec.headers()
    files: dict[str, str] = {}
    pending = [spec.source]
    while pending:
        name = pending.pop()
        if name not in files:
            files[name] = generated.get(name) or _text_of(name)
            pending += _INCLUDE.findall(files[name])
    return Source(f"{spec.kernel}.cu", files.pop(spec.source), dict(sorted(files.items())))


def _text_of(name: str) -> str:
    if name.startswith("generated/"):
        return _module_header(name.removeprefix("generated/").removesuffix(".cuh").replace("/", "."))
    with open(f"{ROOT}/{name}", encoding="utf-8") as file:
        return file.read()


def _header(declarations: list[str], modules: Iterable[str] = ()) -> str:
    paths = (f"generated/{module.removeprefix('rtc_attn.').replace('.', '/')}.cuh" for module in sorted(modules))
    includes = (f'#include "{path}"' for path in ("base/types.cuh", *paths))
    return "\n".join(["#pragma once", *includes, "namespace rtc {", *declarations, "}\n"])


@functools.cache
def _module_header(module: str) -> str:
    return _header(*declare_module(importlib.import_module(f"rtc_attn.{module}")))


def _spec_header(spec: Spec) -> str:
    constants = spec.constants()
    modules = {type(value).__module__ for value in constants.values() if isinstance(value, enum.Enum)}
    return _header([declare_constants(constants)], modules)


@functools.cache
def _target_headers(target: Target) -> dict[str, str]:
    capabilities = {
        "kLanes": target.warp_size,
        "kAsyncCopy": target.async_copy,
        "kTransposingLoads": target.transposing_loads,
        "kPacksBf16": target.packs_bf16,
        "kMultipliesBf16": target.multiplies_bf16,
        "kWidensE4m3": target.widens_e4m3 is Dtype.fp8_e4m3,
        "kWidensE4m3Fnuz": target.widens_e4m3 is Dtype.fp8_e4m3fnuz,
        "kPacksE4m3": target.packs_e4m3,
        "kReplicatedOperands": target.replicated_operands,
        "kMmaDepth": target.mma_depth,
        "kDies": target.dies,
        "kAtomicFloats": 4 if target.vector_atomics else 1,
        "kPdl": target.pdl,
    }
    return {
        "generated/target.cuh": _header([declare_constants(capabilities)]),
        "generated/mma.cuh": f'#pragma once\n#include "{target.mma.header}"\n',
        "generated/wgmma.cuh": _wgmma_header(),
    }


def _wgmma_header() -> str:
    """The operand lists of wgmma, which inline assembly needs spelled out for every width."""
    lines, uses = ["#pragma once"], []
    for width in range(16, 257, 8):
        count = width // 2
        lines.append(f"#define RTC_ACCUMULATORS_{width}(c) " + ", ".join(f'"+f"(c[{i}])' for i in range(count)))
        names = [", ".join(f"%{i}" for i in range(count)), *(f"%{count + i}" for i in range(7))]
        uses.append(f"X({width}, " + ", ".join(f'"{name}"' for name in names) + ")")
    return "\n".join([*lines, f"#define RTC_FOR_EACH_WGMMA_WIDTH(X) {' '.join(uses)}\n"])
