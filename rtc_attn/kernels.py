"""Kernels as users look at them: their source, and what they take of a chip."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

from rtc_attn.core.arguments import check_dtype, check_size
from rtc_attn.core.dtypes import FLOAT16S, QUANTIZED, QUANTIZED_PAGES
from rtc_attn.core.limits import check_any_head_dim, check_head_dim, padded_head_dim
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
        """The kernel's description, as in `rtc-attn cache list`. Its wording may change."""
        return self._spec.label

    @property
    def source(self) -> str:
        """The generated C++ with all headers inlined, so that it compiles on its own."""
        source = source_of(self._spec)
        return _expanded(source.text, dict(source.headers))

    @property
    def registers(self) -> int:
        """Registers per thread at launch; on AMD, vector registers."""
        return self._resources.registers

    @property
    def spilled_bytes(self) -> int:
        """The stack frame per thread, which holds everything that did not stay in registers."""
        return self._resources.spilled

    @property
    def shared_bytes(self) -> int:
        """Shared memory per thread block, static and dynamic together."""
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
    """A tuple of kernels that prints as a table. Get one from `of_call` or `of_shape`.

    Each kernel has a `label` and its C++ `source`, which need no compiler. It also has `registers` and `spilled_bytes`
    per thread, and `shared_bytes` per thread block. Reading one of those numbers, or printing the table, compiles the
    kernel unless it is cached.

    Raises:
        SetupError, CompileError: a number is read, and the compiler is missing or the kernel cannot be built.

    Example:
        >>> import numpy as np
        >>> import rtc_attn
        >>> kernels = rtc_attn.Kernels.of_shape("sm_90a", head_dim=128, gqa_ratio=4)
        >>> "decode" in kernels[0].label, "__global__" in kernels[0].source
        (True, True)
        >>> q = np.ones((1, 4, 2, 64), np.float16)
        >>> len(rtc_attn.Kernels.of_call(rtc_attn.attention, q, q, q, causal=True))  # the CPU launches no kernels
        0
    """

    @classmethod
    def of_call(cls, function: Callable[..., object], /, *args: Any, **keywords: Any) -> Kernels:
        """Run `function(*args, **keywords)`, and list the rtc-attn kernels that it launches on this thread.

        Any function works, from `rtc_attn.attention` to a model's `generate`. Its result is dropped, and its exceptions
        pass through. Arrays on the CPU launch no kernels, and the replay of a graph is not seen.

        Returns:
            The `Kernels`, each once and in the order of its first launch.
        """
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
        """List the decode and prefill kernels that attention calls of one shape choose from. It needs no GPU.

        Args:
            arch: the GPU architecture, such as "sm_90a" or "gfx942".
            head_dim, v_dim: the head size of q and k, and of v. `v_dim` defaults to `head_dim`.
            dtype: q's dtype, fp16 or bf16.
            kv_dtype: the cache's dtype, which is q's by default, an 8-bit dtype, or "nvfp4" for pages.
            block_size: the tokens per page, or None for keys that are not paged.
            gqa_ratio: the query heads per KV head.

        Returns:
            The `Kernels`, which are not compiled yet.

        Raises:
            TypeError: an argument has the wrong type, or a dtype is not supported.
            ValueError: a size is not supported.
            SetupError: `arch` is not supported.
        """
        if not isinstance(arch, str):
            raise TypeError(f'arch is {arch!r}; it needs a name such as "sm_90a"')
        q = check_dtype("dtype", dtype, FLOAT16S)
        quantized = QUANTIZED if block_size is None else QUANTIZED_PAGES
        kv = q if kv_dtype is None else check_dtype("kv_dtype", kv_dtype, (q, *quantized))
        dims = check_size("head_dim", head_dim), check_size("v_dim", head_dim if v_dim is None else v_dim)
        for name, size in zip(("head_dim", "v_dim"), dims, strict=True):
            if block_size is None:
                check_any_head_dim(name, size)
            else:
                check_head_dim(name, size, kv)
        dims = padded_head_dim(dims[0], kv), padded_head_dim(dims[1], kv)
        paging = 0 if block_size is None else check_size("block_size", block_size)
        shape = DecodeShape(q, kv, *dims, paging, check_size("gqa_ratio", gqa_ratio))
        target = find_target(arch)
        target.check_multiplies("q", q)
        return cls(map(Kernel, shape.specs(target)))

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
