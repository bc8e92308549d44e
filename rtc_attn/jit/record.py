"""The file that RTC_ATTN_RECORD writes and `compile --from` reads: one JSON object per line, one line per spec.

A line keeps only what the caller chose, and no tile sizes, so it still names the right kernels after they change.
A full disk can cut a line short anywhere, and the next may then follow it with no line break.
Reading skips the cut one.
"""

import json
import logging
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rtc_attn.core.dtypes import Dtype, find_dtype
from rtc_attn.core.files import errors_at, read_text, strict_decoder
from rtc_attn.core.limits import MAX_LENGTH, check_head_dim
from rtc_attn.errors import listed
from rtc_attn.jit.spec import Shape, Spec

logger = logging.getLogger("rtc_attn")

FORMAT = 1
MAX_FILE_BYTES = 64 << 20


_OPENING = f'{{"format": {FORMAT}, "kernel": '  # of every line that we write. No JSON string can hold it
_STRING = re.compile(r'"(?:\\.|[^"\\])*"?')
_DECODER = strict_decoder()
_CHECKED_BYTES = 8192  # at the start of a file, before we append to it

_recorded: set[tuple[str | None, Spec]] = set()


def record(spec: Spec) -> None:
    path = os.environ.get("RTC_ATTN_RECORD")
    if not path:
        return
    line = {"format": FORMAT, "kernel": spec.kernel, "arch": spec.target.name}
    if spec.shape:
        line |= spec.shape.record_fields()
    try:
        _append(path, json.dumps(line).encode() + b"\n")
    except OSError as error:
        logger.warning("%s is missing from RTC_ATTN_RECORD=%s (%s)", spec.label, path, error)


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


class RecordLine:
    """A line that has been read. Its methods check one member each, and name it in their errors."""

    def __init__(self, members: Any) -> None:
        if not isinstance(members, dict):
            raise ValueError("not a JSON object")
        if members.get("format") != FORMAT or members["format"] is True:
            raise ValueError(f'"format" is {members.get("format")!r}; this release reads format {FORMAT}')
        if not isinstance(members.get("arch"), str):
            raise ValueError(f'"arch" is {members.get("arch")!r}; it needs a name such as "sm_90a"')
        self.members: dict[str, Any] = members
        self.arch: str = members["arch"]

    def dtype(self, name: str, choices: Sequence[Dtype]) -> Dtype:
        found = find_dtype(self.members.get(name))
        if found is None or found not in choices:
            raise ValueError(f'"{name}" is {self.members.get(name)!r}; it needs {listed(choices)}')
        return found

    def size(self, name: str, least: int = 1) -> int:
        value = self.members.get(name)
        if type(value) is not int or not least <= value <= MAX_LENGTH:
            raise ValueError(f'"{name}" is {value!r}; it needs an integer from {least} to {MAX_LENGTH}')
        return value

    def flag(self, name: str) -> bool:
        """False if the line lacks it."""
        value = self.members.get(name, False)
        if not isinstance(value, bool):
            raise ValueError(f'"{name}" is {value!r}; it needs true or false')
        return value

    def head_dim(self, name: str, dtype: Dtype) -> int:
        size = self.size(name)
        check_head_dim(f'"{name}"', size, dtype)
        return size


def read_shapes(path: Path, shape_of: Callable[[RecordLine], Shape | None]) -> list[tuple[str, Shape | None]]:
    """The architecture and the shape of each line, each pair once."""
    found: list[tuple[str, Shape | None]] = []
    cut = []
    for number, text in enumerate(_lines(read_text(path, MAX_FILE_BYTES, "a record of specs")), 1):
        with errors_at(f"{path}, line {number}"):
            values, was_cut = _split(text)
            found += [(line.arch, shape_of(line)) for line in map(RecordLine, values)]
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
