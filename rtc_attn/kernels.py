"""Kernels as users look at them: their source, and what they take of a chip."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

from rtc_attn.core.arguments import check_dtype, check_size
from rtc_attn.core.dtypes import FLOAT16S, QUANTIZED
from rtc_attn.core.limits import check_head_dim
from rtc_attn.core.targets import find_target
from rtc_attn.jit import build
from rtc_attn.jit.compilers import Resources, resources_of
from rtc_attn.jit.sources import source_of
from rtc_attn.jit.spec import Spec
from rtc_attn.ops.attention.decode import DecodeShape
from rtc_attn.runtime.executable import LAUNCHED


class Kernel:
    """One kernel for one target. It is compiled, unless the cache has it, when a number is first asked for."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec

    @property
    def label(self) -> str:
        return self._spec.label

    @property
    def source(self) -> str:
        """The C++ text with all its headers in place, so that it compiles alone."""
        source = source_of(self._spec)
        return _expanded(source.text, dict(source.headers))

    @property
    def registers(self) -> int:
        """Of a thread."""
        return self._resources.registers

    @property
    def spilled_bytes(self) -> int:
        """Of a thread: its stack frame, which holds all that did not stay in registers."""
        return self._resources.spilled

    @property
    def shared_bytes(self) -> int:
        """Of a block."""
        return self._resources.static_shared_bytes + self._spec.shared_bytes

    @functools.cached_property
    def _resources(self) -> Resources:
        return resources_of(build.obtain(self._spec), self._spec.target)

    def __repr__(self) -> str:
        return (
            f"<Kernel {self.label} for {self._spec.target.name}: registers={self.registers}, "
            f"spilled_bytes={self.spilled_bytes}, shared_bytes={self.shared_bytes}>"
        )


class Kernels(tuple[Kernel, ...]):
    """Kernels, each with `label`, `source`, `registers`, `spilled_bytes` and `shared_bytes`. They print as a table."""

    @classmethod
    def of_call(cls, function: Callable[..., object], /, *args: Any, **keywords: Any) -> Kernels:
        """Run any function, and list the kernels of ours that it launches on this thread, each once and in order."""
        outer = LAUNCHED.get()
        launched: dict[Spec, None] = {}
        token = LAUNCHED.set(launched)
        try:
            function(*args, **keywords)
        finally:
            LAUNCHED.reset(token)
            if outer is not None:
                outer |= launched
        return cls(map(Kernel, launched))

    @classmethod
    def of_shape(
        cls,
        arch: str,
        *,
        head_dim: int,
        v_dim: int | None = None,
        dtype: Any = "bf16",
        kv_dtype: Any = None,
        block_size: int | None = 16,
        gqa_ratio: int = 1,
    ) -> Kernels:
        """The decode and prefill kernels that calls of a shape pick from on `arch`, such as "sm_90a". Needs no GPU.

        `dtype` is q's, and by default the cache's too. A `block_size` of None stands for keys that are not paged.
        """
        if not isinstance(arch, str):
            raise TypeError(f'arch is {arch!r}; it needs a name such as "sm_90a"')
        q = check_dtype("dtype", dtype, FLOAT16S)
        kv = q if kv_dtype is None else check_dtype("kv_dtype", kv_dtype, (q, *QUANTIZED))
        dims = check_size("head_dim", head_dim), check_size("v_dim", head_dim if v_dim is None else v_dim)
        for name, size in zip(("head_dim", "v_dim"), dims, strict=True):
            check_head_dim(name, size, kv)
        paging = 0 if block_size is None else check_size("block_size", block_size)
        shape = DecodeShape(q, kv, *dims, paging, check_size("gqa_ratio", gqa_ratio))
        return cls(map(Kernel, shape.specs(find_target(arch))))

    def __repr__(self) -> str:
        if not self:
            return "No kernels. Arrays on the CPU use none; Kernels.of_shape lists a GPU's without one."
        rows = [(k._spec.target.name, k.registers, k.spilled_bytes, k.shared_bytes, k.label) for k in self]
        titles = ("", "target", "registers", "spilled bytes", "shared bytes", "label")
        line = "{:>2}  {:10}  {:>9}  {:>13}  {:>12}  {}".format
        return "\n".join([line(*titles), *(line(index, *row) for index, row in enumerate(rows))])


def _expanded(text: str, unread: dict[str, str]) -> str:
    """With each header where it is first included."""

    def header(include: re.Match[str]) -> str:
        name, body = include[1], unread.pop(include[1], "").replace("#pragma once\n", "")
        return body and f"// ---- {name}\n{_expanded(body, unread)}// ---- end of {name}\n"

    return re.sub(r'(?m)^#include "([^"]+)".*\n', header, text)
