"""The text that a spec compiles from: one kernel file and every header that it reaches."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rtc_attn.core.targets import Vendor
from rtc_attn.jit.spec import Spec
from rtc_attn.jit.structs import declare, declare_constants, declared_in, with_dependencies

_PACKAGE = Path(__file__).resolve().parent.parent
# Inside the package when it is installed from a wheel, and beside it in a checkout.
ROOT = next(folder for folder in (_PACKAGE / "kernel_src", _PACKAGE.parent / "kernel_src") if folder.is_dir())
_INCLUDE = re.compile(r'#include "(?<![^\n]#include ")([^"]+)"')  # at a line's start; "^" would make the search slow


@dataclass(frozen=True)
class Source:
    name: str
    text: str
    headers: dict[str, str]


def _header(*declarations: str) -> str:
    return "\n".join(('#pragma once\n#include "base/types.cuh"\nnamespace rtc {', *declarations, "}\n"))


@functools.cache
def _params_header() -> str:
    from rtc_attn.catalog import all_modules

    modules = all_modules()
    kinds = [x for module in modules for x in declared_in(module)]
    constants = {k: v for module in modules for k, v in vars(module).get("KERNEL_CONSTANTS", {}).items()}
    text = _header(*map(declare, with_dependencies(kinds)), declare_constants(constants))
    # The kernels still have the structs' earlier names.
    return re.sub(r"\b(Batch|ColumnMask|(?:Hopper)?(?:Prefill|Mla|Projection)|Tokens|Rotation|AppendSide|Grouping|Rounding|Phase|BlockRope)Params\b", r"\1", text)  # noqa: E501  # fmt: skip


@functools.cache
def _wgmma_header() -> str:
    """The operand lists of wgmma, which inline assembly needs spelled out for every width."""
    lines, uses = ["#pragma once"], []
    for width in range(16, 257, 8):
        count = width // 2
        lines.append(f"#define RTC_ACCUMULATORS_{width}(c) " + ", ".join(f'"+f"(c[{i}])' for i in range(count)))
        names = [", ".join(f"%{i}" for i in range(count)), *(f"%{count + i}" for i in range(7))]
        uses.append(f"X({width}, " + ", ".join(f'"{name}"' for name in names) + ")")
    return "\n".join([*lines, f"#define RTC_FOR_EACH_WGMMA_WIDTH(X) {' '.join(uses)}\n"])


@functools.cache
def kernel_files() -> dict[str, str]:
    """Each kernel's path below ROOT. A kernel is named after its file, in whichever folder that lies."""
    return {path.stem: path.relative_to(ROOT).as_posix() for path in ROOT.rglob("*.cu")}


def _read(name: str) -> str:
    with open(f"{ROOT}/{name}", encoding="utf-8") as file:
        return file.read()


def source_of(spec: Spec) -> Source:
    target, own = spec.target, spec.headers()
    features = declare_constants({"kNativeE4m3": target.native_e4m3, "kDependentLaunch": target.pdl})
    generated: dict[str, Callable[[], str]] = {
        "generated/params.cuh": _params_header,
        "generated/target.cuh": lambda: _header(f"#define RTC_AMD {int(target.vendor is Vendor.amd)}", features),
        "generated/wgmma.cuh": _wgmma_header,
        "generated/spec.cuh": lambda: _header(declare_constants({**spec.constants()})),
    }
    main = kernel_files()[spec.kernel]
    files: dict[str, str] = {}
    pending = [main]
    while pending:
        name = pending.pop()
        if name not in files:
            files[name] = generated[name]() if name in generated else own.get(name) or _read(name)
            pending += _INCLUDE.findall(files[name])
    return Source(f"{spec.kernel}.cu", files.pop(main), dict(sorted(files.items())))
