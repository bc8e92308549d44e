"""Every kernel that the package has, by family: what `rtc-attn compile` builds, and what a record may name."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from rtc_attn.core.targets import Target
from rtc_attn.jit.record import RecordLine, read_shapes
from rtc_attn.jit.spec import HelperKernel, HelperSpec, Shape, Spec
from rtc_attn.ops.attention.backward.config import BackwardShape
from rtc_attn.ops.attention.decode import DecodeShape
from rtc_attn.ops.attention.prefill_config import PrefillShape
from rtc_attn.ops.mla.config import MlaShape
from rtc_attn.ops.mla_prolog.project import ProjectionShape
from rtc_attn.ops.select_keys.config import IndexerShape
from rtc_attn.ops.sparse_attention.launch import SparseShape

ShapeReader = Callable[[RecordLine], Shape]

# Each family is a module or a package, and imports only those above it. Its helper kernels are the `HelperKernel`s
# that its modules define. Its specialised kernels are listed here, each with the reader of its line in a record.
FAMILIES: dict[str, dict[str, ShapeReader]] = {
    "ops.convert": {},
    "ops.sum_axes": {},
    "ops.quantize": {},
    "ops.merge_states": {},
    "ops.rope": {},
    "ops.kv_cache": {},
    "ops.attention": {
        "paged_decode": DecodeShape.from_record,
        "prefill": PrefillShape.from_record,
        "prefill_hopper": PrefillShape.from_record,
        "visible_blocks": PrefillShape.from_record,
        "backward": BackwardShape.from_record,
        "backward_hopper": BackwardShape.from_record,
        "bias_gradient": BackwardShape.from_record,
    },
    "ops.sparse_attention": {"sparse_decode": SparseShape.from_record},
    "ops.select_keys": {"score_keys": IndexerShape.from_record, "score_keys_hopper": IndexerShape.from_record},
    "ops.mla": {"mla": MlaShape.from_record, "mla_hopper": MlaShape.from_record},
    "ops.plan_decode": {},
    "ops.mla_prolog": {"project": ProjectionShape.from_record, "project_hopper": ProjectionShape.from_record},
    "ops.block_attention": {},
    "compat.flash_attn": {},
    "compat.flash_mla": {},
}


def helper_specs(target: Target) -> list[Spec]:
    return [HelperSpec(target, helper) for helper in _helpers()]


def read_record(path: Path) -> list[tuple[str, Shape | None]]:
    """The architecture of each line, with its shape unless it names a helper kernel."""
    return read_shapes(path, _shape_of)


def _shape_of(line: RecordLine) -> Shape | None:
    kernel = line.members.get("kernel")
    if any(kernel == Path(helper.source).stem for helper in _helpers()):
        return None
    for readers in FAMILIES.values():
        if isinstance(kernel, str) and kernel in readers:
            return readers[kernel](line)
    raise ValueError(f'"kernel" is {kernel!r}, which this release does not have')


@functools.cache
def _helpers() -> list[HelperKernel]:
    values = (value for family in FAMILIES for module in _modules(family) for value in vars(module).values())
    return list(dict.fromkeys(value for value in values if isinstance(value, HelperKernel)))


def _modules(family: str) -> list[ModuleType]:
    root = importlib.import_module(f"rtc_attn.{family}")
    members = pkgutil.walk_packages(getattr(root, "__path__", []), f"{root.__name__}.")
    return [root, *(importlib.import_module(member.name) for member in members)]
