"""Records on a full disk, and RTC_ATTN_RECORD naming a file that is not one."""

import json
import os
import resource

import pytest

from rtc_attn.catalog import read_record
from rtc_attn.core.targets import TARGETS
from rtc_attn.jit.record import record
from rtc_attn.jit.spec import HelperSpec
from rtc_attn.ops.attention.split_kv import MERGE_PIECES_KERNEL
from tests.support.records import RECORD, SHAPE

SPEC = HelperSpec(TARGETS["sm_90a"], MERGE_PIECES_KERNEL)
HELPER, DECODE = RECORD.splitlines(keepends=True)
BOTH = [("sm_90a", None), ("sm_90a", SHAPE)]
VARIANT = {"score": '[&] { return score; }() /* {"format": 1, "kernel": \\ */', "keep": None, "scalars": {"n": "int"}}
WITH_VARIANT = json.dumps(json.loads(DECODE) | {"variant": VARIANT | {"arrays": {}}}) + "\n"


@pytest.mark.parametrize("room", [0, 1, 10, 40])
def test_a_short_write_is_a_warning_and_costs_one_line(record_path, room, caplog):
    record_path.write_text(DECODE)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(DECODE) + room, limits[1]))
    try:
        record(SPEC)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"merge_pieces is missing from RTC_ATTN_RECORD={record_path}" in caplog.text
    record(SPEC)
    assert record_path.read_text().splitlines() == [
        line.rstrip("\n") for line in (DECODE, HELPER[:room], HELPER) if line
    ]
    assert read_record(record_path) == BOTH[::-1]


@pytest.mark.parametrize(
    "layout",
    ["{helper}{cut}{decode}", "{helper}{decode}{cut}", "{cut}{cut}{helper}{decode}", "{cut}\n{helper}{decode}"],
)
def test_every_whole_line_is_read_wherever_another_was_cut(record_path, layout, caplog):
    for length in range(1, len(WITH_VARIANT) - 1):
        caplog.clear()
        record_path.write_text(layout.format(helper=HELPER, decode=DECODE, cut=WITH_VARIANT[:length]))
        assert read_record(record_path) == BOTH, length
        number = layout.partition("{cut}")[0].count("{") + 1
        assert caplog.messages == [
            f"{record_path}, line {number}: skipped a spec that was cut short, as by a full disk"
        ]


@pytest.mark.parametrize("between", ["", "\r", "\n\ufeff", HELPER[:5]])
def test_lines_that_were_joined_are_both_read(record_path, between):
    record_path.write_text(HELPER.rstrip() + between + DECODE, encoding="utf-8")
    assert read_record(record_path) == BOTH


def test_a_variant_may_hold_anything(record_path, caplog):
    record_path.write_text(WITH_VARIANT)
    ((_, shape),) = read_record(record_path)
    assert (shape.variant.score, caplog.text) == (VARIANT["score"], "")


@pytest.mark.parametrize(
    "before",
    [
        "",
        "\ufeff\r\n" + DECODE.replace("\n", "\r\n"),
        DECODE.rstrip(),
        DECODE[:3],
        DECODE[:50] + DECODE,
        json.dumps(json.loads(DECODE), sort_keys=True, separators=(",", ":")) + "\n",
        pytest.param((json.dumps(json.loads(DECODE), sort_keys=True) + "\n") * 100, id="many lines"),
        pytest.param(WITH_VARIANT.replace("return", "return" + " " * 10_000), id="a long line"),
    ],
)
def test_a_record_is_appended_to_however_it_was_left(record_path, before, caplog):
    record_path.write_bytes(before.encode())
    record(SPEC)
    assert caplog.text == ""
    assert record_path.read_bytes().startswith(before.encode()) and record_path.read_bytes().endswith(HELPER.encode())
    assert ("sm_90a", None) in read_record(record_path)


@pytest.mark.parametrize(
    "content",
    [
        b"import rtc_attn\n",
        b'{\n  "hidden_size": 64\n}\n',
        b'{"format": 1, "prompt": "hello"}\n',
        b"1 2 3\n",
        pytest.param(bytes(range(256)) * 100, id="binary"),
        pytest.param(b"[" * 100_000, id="deep"),
        pytest.param(b"\n" + b"x" * 100_000, id="a long line"),
        pytest.param(RECORD.encode("utf-16"), id="utf-16"),
    ],
)
@pytest.mark.parametrize("is_link", [False, True])
def test_another_file_is_left_as_it_is(record_path, content, is_link, caplog):
    if is_link:
        record_path.symlink_to("theirs")
    record_path.write_bytes(content)
    record(SPEC)
    assert record_path.read_bytes() == content
    assert "is not a record" in caplog.text


def test_a_record_may_be_a_pipe(record_path):
    os.mkfifo(record_path)
    with open(os.open(record_path, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        record(SPEC)
        assert reader.read() == HELPER
