"""The file that RTC_ATTN_RECORD writes and `compile --from` reads: a JSON object a line, a line a spec.

A line keeps only what the caller chose, and no tile sizes, so it still names the right kernels after they change.
"""

from __future__ import annotations

import enum
import json
import logging
import os
from pathlib import Path
from typing import Any

from rtc_attn.dtypes import HALVES, QUANTIZED, Dtype, find_dtype, listed
from rtc_attn.launch.mla_specs import MlaShape
from rtc_attn.launch.projection_specs import NOPE_DIMS, ROPE_DIMS, ProjectionShape
from rtc_attn.launch.specs import (
    HELPER_KERNELS,
    WEIGHT_FORMATS,
    HeadShape,
    HelperSpec,
    PrefillShape,
    Shape,
    Spec,
    check_head_dim,
    check_rope_dim,
    packed_format,
    variant_in,
)
from rtc_attn.problems import GroupScales
from rtc_attn.variant_code import VariantCode

logger = logging.getLogger("rtc_attn")

FORMAT = 1
MAX_FILE_BYTES = 64 << 20

Line = dict[str, Any]

_recorded: set[tuple[str | None, Spec]] = set()


def record(spec: Spec) -> None:
    path = os.environ.get("RTC_ATTN_RECORD")
    if not path:
        return
    line: Line = {"format": FORMAT, "kernel": spec.kernel, "arch": spec.target.name}
    if not isinstance(spec, HelperSpec):
        line |= {
            name: value.name if isinstance(value, enum.Enum) else value
            for name, value in vars(spec.shape).items()
            if name != "variant"
        }
    if variant := variant_in(spec):
        line["variant"] = variant.to_json()
    try:
        with open(path, "ab", buffering=0) as file:  # one write, so lines of several processes do not mix
            file.write(json.dumps(line).encode() + b"\n")
    except OSError as error:
        logger.warning("Cannot append to RTC_ATTN_RECORD=%s (%s)", path, error)


def record_once(spec: Spec) -> None:
    key = (os.environ.get("RTC_ATTN_RECORD"), spec)
    if key not in _recorded:
        _recorded.add(key)
        record(spec)


def read_text(path: Path, max_bytes: int, what: str) -> str:
    """JSON as editors save it: UTF-8, 16 or 32, with or without a byte order mark."""
    with path.open("rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise ValueError(f"{path} is over {max_bytes >> 20} MiB, too large for {what}")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not text: {error}") from None


def read_record(path: Path) -> list[tuple[str, Shape | None]]:
    """The architecture of each line, with its shape unless it is a helper kernel."""
    found = []
    for number, line in enumerate(read_text(path, MAX_FILE_BYTES, "a record of specs").splitlines(), 1):
        try:
            if line.strip():
                found.append(_parse(json.loads(line)))
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {number}: not a JSON object on one line ({error.msg})") from None
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if not found:
        raise ValueError(f"{path} lists no specs; run your program with RTC_ATTN_RECORD={path} first")
    return list(dict.fromkeys(found))


def _parse(line: Any) -> tuple[str, Shape | None]:
    if not isinstance(line, dict):
        raise ValueError("not a JSON object")
    if line.get("format") != FORMAT:
        raise ValueError(f'"format" is {line.get("format")!r}; this release reads format {FORMAT}')
    arch, kernel = line.get("arch"), line.get("kernel")
    if not isinstance(arch, str):
        raise ValueError(f'"arch" is {arch!r}; it needs a name such as "sm_90a"')
    if kernel in HELPER_KERNELS:
        return arch, None
    if kernel in ("mla", "mla_hopper"):
        return arch, _mla_shape(line)
    if kernel in ("project", "project_hopper"):
        return arch, _projection_shape(line)
    if kernel not in ("paged_decode", "prefill", "prefill_hopper"):
        raise ValueError(f'"kernel" is {kernel!r}, which this release does not have')

    is_decode = kernel == "paged_decode"
    q_dtype = _dtype(line, "dtype", HALVES if is_decode else (*HALVES, Dtype.fp8_e4m3))
    kv_dtype = _dtype(line, "kv_dtype", (q_dtype, *QUANTIZED) if q_dtype in HALVES else (q_dtype,))
    dims = _head_dim(line, "head_dim", kv_dtype), _head_dim(line, "v_dim", kv_dtype)
    variant = VariantCode.from_json(line["variant"]) if "variant" in line else None
    if is_decode:
        paging = _size(line, "block_size", least=0)
        return arch, HeadShape(q_dtype, kv_dtype, *dims, paging, _size(line, "gqa_ratio"), variant)
    return arch, PrefillShape(q_dtype, kv_dtype, *dims, variant)


def _mla_shape(line: Line) -> MlaShape:
    names = list(GroupScales.__members__)
    if line.get("group_scales") not in names:
        raise ValueError(f'"group_scales" is {line.get("group_scales")!r}; it needs {listed(names)}')
    scales, q_dtype = GroupScales[line["group_scales"]], _dtype(line, "dtype", HALVES)
    kv_dtype = _dtype(line, "kv_dtype", (q_dtype, *QUANTIZED))
    latent_dim, rope_dim = _head_dim(line, "latent_dim", kv_dtype), _size(line, "rope_dim", least=0)
    rope_dtypes = (Dtype.bf16,) if scales else (q_dtype, *QUANTIZED) if rope_dim else (kv_dtype,)
    rope_dtype = _dtype(line, "rope_dtype", rope_dtypes)
    check_rope_dim('"rope_dim"', rope_dim, rope_dtype)
    shape = MlaShape(q_dtype, kv_dtype, rope_dtype, latent_dim, rope_dim, _size(line, "v_dim"), scales)
    if scales and not packed_format(shape):
        raise ValueError(
            f'"group_scales" is {scales.name!r}, but no packed row has those with {latent_dim} latent channels '
            f"of {kv_dtype}, {rope_dim} rope channels and values of {shape.v_dim}"
        )
    if not scales and shape.v_dim != latent_dim:
        raise ValueError(f'"v_dim" is {shape.v_dim}; it needs to equal "latent_dim", {latent_dim}')
    return shape


def _projection_shape(line: Line) -> ProjectionShape:
    dtype = _dtype(line, "dtype", tuple(dict.fromkeys(shape.dtype for shape in WEIGHT_FORMATS.values())))
    has_exponents = line.get("has_exponents")
    if type(has_exponents) is not bool or ProjectionShape(dtype, has_exponents) not in WEIGHT_FORMATS.values():
        raise ValueError(f'"has_exponents" is {has_exponents!r}; it needs false, or true with a "dtype" of fp8_e4m3')
    nope_dim, rope_dim = (_size(line, name, least=0) for name in ("nope_dim", "rope_dim"))
    if (nope_dim or rope_dim) and not (nope_dim in NOPE_DIMS and rope_dim in ROPE_DIMS):
        raise ValueError(
            f'"nope_dim" and "rope_dim" are {nope_dim} and {rope_dim}; '
            f"they need {listed(NOPE_DIMS)} and {listed(ROPE_DIMS)}, or both 0"
        )
    return ProjectionShape(dtype, has_exponents, nope_dim, rope_dim)


def _dtype(line: Line, name: str, choices: tuple[Dtype, ...]) -> Dtype:
    found = find_dtype(line.get(name))
    if found is None or found not in choices:
        raise ValueError(f'"{name}" is {line.get(name)!r}; it needs {listed(choices)}')
    return found


def _size(line: Line, name: str, least: int = 1) -> int:
    value = line.get(name)
    if type(value) is not int or not least <= value < 2**30:
        raise ValueError(f'"{name}" is {value!r}; it needs an integer from {least} to {2**30 - 1}')
    return value


def _head_dim(line: Line, name: str, dtype: Dtype) -> int:
    size = _size(line, name)
    check_head_dim(f'"{name}"', size, dtype)
    return size
