"""The custom rows of `rtc-attn bench`, written as in `decode:64x4096,heads=32/8,dtype=int8`."""

from __future__ import annotations

from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.limits import MAX_HEAD_DIM, MAX_LENGTH, check_head_dim
from rtc_attn.errors import listed

from .decode import DecodeBenchShape
from .mla import PACKED_FORMAT, MlaBenchShape
from .prefill import CHECKED_TOKENS, PrefillBenchShape

CustomShape = DecodeBenchShape | PrefillBenchShape | MlaBenchShape

DEFAULTS = {
    "decode": {"heads": "32/8", "head_dim": "128", "dtype": "bf16", "block_size": "16"},
    "prefill": {"heads": "32/8", "head_dim": "128", "dtype": "bf16", "causal": "1", "block_size": "0"},
    "backward": {"heads": "32/8", "head_dim": "128", "dtype": "bf16", "causal": "1"},
    "mla": {"heads": "128", "dtype": "bf16", "q_len": "1", "topk": "0"},
}
# The host draws data and checks results too, and these keep its part small.
MAX_HEADS = 256
MAX_COUNT = 2**16  # sequences, or tokens per page


def parse_shape(text: str) -> CustomShape:
    """Raises a ValueError that names the wrong part."""
    kind, _, rest = text.partition(":")
    if kind not in DEFAULTS:
        raise ValueError(f"the kind is {kind!r}; it needs {listed(DEFAULTS)}")
    size, *settings = rest.split(",")
    if size.count("x") != 1:
        raise ValueError(f"the size is {size!r}; it needs BATCHxLENGTH, as in {kind}:8x4096")
    batch, length = size.split("x")
    given: dict[str, str] = {}
    for name, _, value in (setting.partition("=") for setting in settings):
        if name not in DEFAULTS[kind]:
            raise ValueError(f"{kind} has no setting {name!r}; it takes {listed(DEFAULTS[kind])}")
        if name in given:
            raise ValueError(f"{name} is given twice")
        given[name] = value
    make = {"decode": _decode, "prefill": _prefill, "backward": _backward, "mla": _mla}[kind]
    return make(_integer("the batch", batch, MAX_COUNT), length, DEFAULTS[kind] | given)


def _decode(batch: int, length: str, settings: dict[str, str]) -> CustomShape:
    dtype = _dtype(settings["dtype"], "bf16", "fp16", "fp8_e4m3", "int8", "nvfp4")
    lengths = (_integer("the length", length),) * batch
    block_size = _integer("block_size", settings["block_size"], MAX_COUNT)
    return DecodeBenchShape(
        lengths, *_heads(settings["heads"]), _head_dim(settings["head_dim"], dtype), dtype, block_size
    )


def _prefill(batch: int, length: str, settings: dict[str, str]) -> CustomShape:
    dtype = _dtype(settings["dtype"], "bf16", "fp16", "fp8_e4m3")
    tokens = _integer("the length", length, least=2 * CHECKED_TOKENS)
    head_dim, v_dim = (_head_dim(size, dtype) for size in _pair(settings["head_dim"]))
    causal = bool(_integer("causal", settings["causal"], 1, least=0))
    block_size = _integer("block_size", settings["block_size"], MAX_COUNT, least=0)
    if block_size and tokens % block_size:
        raise ValueError(f"block_size is {block_size}; it needs to divide the length")
    return PrefillBenchShape(batch, tokens, *_heads(settings["heads"]), head_dim, v_dim, causal, dtype, block_size)


def _backward(batch: int, length: str, settings: dict[str, str]) -> CustomShape:
    _dtype(settings["dtype"], "bf16", "fp16")
    return _prefill(batch, length, settings | {"block_size": "0"})


def _mla(batch: int, length: str, settings: dict[str, str]) -> CustomShape:
    dtype = _dtype(settings["dtype"], "bf16", "fp8_e4m3", PACKED_FORMAT)
    keys, heads = _integer("the length", length), _integer("heads", settings["heads"], MAX_HEADS)
    q_len, topk = _integer("q_len", settings["q_len"], keys), _integer("topk", settings["topk"], keys, least=0)
    return MlaBenchShape(batch, keys, heads, q_len, dtype, topk)


def _integer(name: str, text: str, most: int = MAX_LENGTH, least: int = 1) -> int:
    if not text.isdecimal() or not least <= int(text) <= most:
        raise ValueError(f"{name} is {text!r}; it needs an integer from {least} to {most}")
    return int(text)


def _pair(text: str) -> tuple[str, str]:
    """`a/b`, or `a` for both."""
    first, slash, second = text.partition("/")
    return first, second if slash else first


def _heads(text: str) -> tuple[int, int]:
    heads, kv_heads = (_integer("heads", count, MAX_HEADS) for count in _pair(text))
    if heads % kv_heads:
        raise ValueError(f"heads is {text!r}; the query heads need to be a multiple of the KV heads")
    return heads, kv_heads


def _head_dim(text: str, dtype: Dtype) -> int:
    size = _integer("head_dim", text, MAX_HEAD_DIM)
    check_head_dim("head_dim", size, dtype)
    return size


def _dtype(text: str, *choices: str) -> Dtype:
    if text not in choices:
        raise ValueError(f"dtype is {text!r}; it needs {listed(choices)}")
    return Dtype.uint8 if text == PACKED_FORMAT else Dtype[text]
