"""The file that RTC_ATTN_RECORD writes and `compile --from` reads: a JSON object a line, a line a spec.

A line keeps only what the caller chose, and no tile sizes, so it still names the right kernels after they change.
A full disk can cut a line short anywhere, and the next may then follow it with no line break.
Reading skips the cut one.
"""

from __future__ import annotations

import enum
import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from rtc_attn.core.dtypes import HALVES, QUANTIZED, Dtype, find_dtype, listed
from rtc_attn.core.json_text import errors_at, read_text, strict_decoder
from rtc_attn.jit.spec import (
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
from rtc_attn.ops.attention.problem import GroupScales
from rtc_attn.ops.attention.variant_code import VariantCode
from rtc_attn.ops.mla.config import MlaShape
from rtc_attn.ops.mla_prolog.project_config import NOPE_DIMS, ROPE_DIMS, ProjectionShape

logger = logging.getLogger("rtc_attn")

FORMAT = 1
MAX_FILE_BYTES = 64 << 20

Line = dict[str, Any]

_OPENING = f'{{"format": {FORMAT}, "kernel": '  # of every line that we write. No JSON string can hold it
_STRING = re.compile(r'"(?:\\.|[^"\\])*"?')
_DECODER = strict_decoder()
_CHECKED_BYTES = 8192  # at the start of a file, before we append to it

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
        _append(path, json.dumps(line).encode() + b"\n")
    except OSError as error:
        logger.warning("%s is missing from rtc_attn_RECORD=%s (%s)", spec.label, path, error)


def _append(path: str, data: bytes) -> None:
    if os.path.isfile(path) and os.path.getsize(path):
        with open(path, "rb") as file:
            if not _is_record(file.read(_CHECKED_BYTES)):
                raise OSError("the file is not a record in UTF-8, so it is left as it is")
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                data = b"\n" + data
    with open(path, "ab", buffering=0) as output:  # one write, so lines of several processes do not mix
        if (written := output.write(data)) < len(data):
            raise OSError(f"only {written} of {len(data)} bytes were written; the disk may be full")


def _is_record(start: bytes) -> bool:
    lines = _lines(start.decode(errors="replace"))
    if len(start) == _CHECKED_BYTES and len(lines) > 1 and any(lines[:-1]):
        lines.pop()  # we have read only a part of it
    try:
        values = [value for line in lines for value in _split(line)[0]]
    except (ValueError, RecursionError):
        return False
    return all(isinstance(value, dict) and {"format", "kernel", "arch"} <= value.keys() for value in values)


def record_once(spec: Spec) -> None:
    key = (os.environ.get("RTC_ATTN_RECORD"), spec)
    if key not in _recorded:
        _recorded.add(key)
        record(spec)


def read_record(path: Path) -> list[tuple[str, Shape | None]]:
    """The architecture of each line, with its shape unless it is a helper kernel."""
    found: list[tuple[str, Shape | None]] = []
    cut = []
    for number, line in enumerate(_lines(read_text(path, MAX_FILE_BYTES, "a record of specs")), 1):
        with errors_at(f"{path}, line {number}"):
            values, was_cut = _split(line)
            found += map(_parse, values)
        if was_cut:
            cut.append(number)
    for number in cut:
        logger.warning("%s, line %d: skipped a spec that was cut short, as by a full disk", path, number)
    if not found:
        raise ValueError(f"{path} lists no specs; run your program with RTC_ATTN_RECORD={path} first")
    return list(dict.fromkeys(found))


def _lines(text: str) -> list[str]:
    """Joining files leaves byte order marks at the start of lines."""
    return [line.lstrip("\ufeff").strip() for line in re.split(r"\r\n?|\n", text)]


def _split(line: str) -> tuple[list[Any], bool]:
    """The whole JSON values in a line, and whether it also holds what a short write left."""
    values, was_cut = [], False
    for part in re.split(f"(?={re.escape(_OPENING)})", line):
        while part := part.lstrip():
            try:
                value, end = _DECODER.raw_decode(part)
            except json.JSONDecodeError as error:
                if not _is_cut(part):
                    found = (part[error.pos :] or part)[:20]
                    raise ValueError(f"not a JSON object on one line ({error.msg}, at {found!r})") from None
                was_cut = True
                break
            values.append(value)
            part = part[end:]
    return values, was_cut


def _is_cut(text: str) -> bool:
    """Whether this is the start of a line of ours, or several such. A typo in a whole line is not."""
    if text.startswith(_OPENING):
        syntax = _STRING.sub("", text)
        return syntax.count("{") > syntax.count("}")
    return text.startswith("{") and all(_OPENING.startswith("{" + start) for start in text.split("{"))


def _parse(line: Any) -> tuple[str, Shape | None]:
    if not isinstance(line, dict):
        raise ValueError("not a JSON object")
    if line.get("format") != FORMAT or line["format"] is True:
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
    if variant and re.search("[\ud800-\udfff]", f"{variant.score}{variant.keep}"):
        raise ValueError('"variant" holds half of a surrogate pair, which is not text')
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
