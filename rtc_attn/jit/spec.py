"""Specs: everything that changes a kernel's code, and nothing else. Sizes, lengths and strides are never here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from rtc_attn.core.targets import Target


class Shape(Protocol):
    """The part of a spec that a model and its cache fix. It is what users name when they warm the cache."""

    def specs(self, target: Target) -> Sequence[Spec]:
        """Every kernel but the helpers that some call with this shape may pick."""

    def warm_options(self) -> str | None:
        """The options of `rtc-attn compile --warm` that build those. None if only a record can name the shape."""

    def record_fields(self) -> dict[str, object]:
        """The members of its line in a record. Their names are released as format 1, so they must not change."""


class Spec(Protocol):
    """One kernel for one target. Specs are frozen dataclasses that inherit this class, and so its defaults."""

    target: Target
    shape: Shape | None
    # A program loads its specs by rising order. If several are missing, the error names the first, so the command
    # that builds it should build the others too.
    load_order: ClassVar[int] = 1

    @property
    def source(self) -> str:
        """The path of its .cu file in kernel_src."""

    @property
    def kernel(self) -> str:
        """The name of its entry point, which is that of its file."""
        return self.source.rpartition("/")[2].removesuffix(".cu")

    @property
    def warps(self) -> int: ...

    @property
    def shared_bytes(self) -> int: ...

    @property
    def label(self) -> str: ...

    @property
    def leaves_room(self) -> bool:
        """Whether the next kernel's blocks should fit on an SM beside this one's, which must then be small."""
        return False

    def constants(self) -> dict[str, int]:
        """What "generated/spec.cuh" declares."""

    def headers(self) -> dict[str, str]:
        """Any further generated headers, by the names under which they are included."""
        return {}


@dataclass(frozen=True)
class HelperKernel:
    """A small kernel that takes even its dtypes at run time, so that one binary serves a target."""

    source: str
    warps: int = 4  # per block
    shared_bytes: int = 0
    leaves_room: bool = False


@dataclass(frozen=True)
class HelperSpec(Spec):
    target: Target
    helper: HelperKernel

    shape = None
    load_order = 2  # every command builds all helpers

    @property
    def source(self) -> str:
        return self.helper.source

    @property
    def warps(self) -> int:
        return self.helper.warps

    @property
    def shared_bytes(self) -> int:
        return self.helper.shared_bytes

    @property
    def label(self) -> str:
        return self.kernel

    @property
    def leaves_room(self) -> bool:
        return self.helper.leaves_room

    def constants(self) -> dict[str, int]:
        return {"kWarps": self.warps, "kSharedBytes": self.shared_bytes}


def label_flags(**flags: bool) -> str:
    """The end of a label: the names of the flags that are set."""
    return "".join(f" {name}" for name, is_set in flags.items() if is_set)
