"""A paged KV cache that does its own bookkeeping."""

import copy
import itertools
import math
import numbers
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rtc_attn.core import nvfp4
from rtc_attn.core.arguments import check_dtype, check_integer, check_size
from rtc_attn.core.dtypes import EIGHT_BIT, FLOAT16S, FLOATS, Dtype
from rtc_attn.core.limits import check_head_dim
from rtc_attn.errors import listed
from rtc_attn.ops.attention.api import paged_attention
from rtc_attn.ops.kv_cache.append import append_kv
from rtc_attn.ops.kv_cache.copy import copy_kv
from rtc_attn.ops.kv_cache.offsets import APPEND_LESS_OFFSETS, AVERAGED_KEYS, FIND_OFFSETS, ScalesAndOffsets
from rtc_attn.paged_cache.pages import Growth, Holding, Pages, Row
from rtc_attn.runtime.arrays import view_of
from rtc_attn.runtime.gpu import selected
from rtc_attn.runtime.inputs import LISTS, array_info, length_hint
from rtc_attn.runtime.stream_order import StreamOrder

NARROWEST_TABLE = 64
MAX_SHOWN = 8  # sequences in a repr
OWN_KEYWORDS = {"k_scale", "v_scale", "kv_format", "layout", "block_table", "seq_lens", "cu_seqlens_q", "shared_prefix"}
PLAIN_NAMES = frozenset((str, int))


class PagedKVCache:
    """A paged KV cache that manages its own pages, block tables, lengths and scales.

    Sequences have names, and forks share pages. It is meant for notebooks and small programs. Its bookkeeping runs on
    the host, so a CUDA graph cannot capture it.

    Args:
        num_pages, block_size: each layer holds `num_pages` pages of `block_size` tokens, all allocated at once.
        num_kv_heads: the number of KV heads.
        head_dim, v_dim: the head size of the keys, and of the values. `v_dim` defaults to `head_dim`.
        like: any array. The cache uses its library and its device.
        dtype: fp16, bf16, int8, an FP8 type or "nvfp4"; on the CPU also fp32 or fp64. A quantised cache finds and keeps
            a scale per token and head, and an offset for the keys of each sequence. The default is the dtype of
            `like`, and `append` then refuses values that it would have to round.
        num_layers: the number of layers. Each has its own keys and values.

    Raises:
        TypeError: an argument has the wrong type, or the dtype is not supported.
        ValueError: a size is not supported, such as a `head_dim` that is not a multiple of 8.

    Example:
        >>> import numpy as np
        >>> import rtc_attn
        >>> q, k = np.ones((1, 40, 8, 64), np.float16), np.ones((1, 40, 2, 64), np.float16)  # a prompt of 40 tokens
        >>> cache = rtc_attn.PagedKVCache(16, num_kv_heads=2, head_dim=64, like=k)
        >>> cache.append(["a"], k, k)
        >>> cache.attend(["a"], q).shape
        (1, 40, 8, 64)
        >>> cache.fork("a", "b")  # shares the prompt's 3 pages
        >>> cache.append(["b"], k[:, 0], k[:, 0])  # one more token, for which the last page is copied
        >>> cache.lengths, cache.free_pages
        ({'a': 40, 'b': 41}, 12)
        >>> cache.free("b")
        >>> cache.truncate("a", 20)  # frees its third page
        >>> cache.lengths, cache.free_pages
        ({'a': 20}, 14)
    """

    def __init__(
        self,
        num_pages: int,
        *,
        num_kv_heads: int,
        head_dim: int,
        like: Any,
        dtype: Any = None,
        v_dim: int | None = None,
        block_size: int = 16,
        num_layers: int = 1,
    ) -> None:
        info = array_info("like", like)
        self._library, self._device = info[0].for_results(info[1]), info[1]
        self._gpu = self._library.gpu(self._device)
        dtypes = (*(FLOAT16S if self._gpu else FLOATS), *EIGHT_BIT, Dtype.nvfp4)
        self._dtype = check_dtype("dtype", str(view_of("like", info).dtype) if dtype is None else dtype, dtypes)
        sizes = {"num_pages": num_pages, "block_size": block_size, "num_kv_heads": num_kv_heads}
        sizes |= {"head_dim": head_dim, "v_dim": head_dim if v_dim is None else v_dim, "num_layers": num_layers}
        pages, block_size, heads, head_dim, v_dim, layers = (check_integer(*item, 1) for item in sizes.items())
        check_size("num_pages * block_size", pages * block_size)
        check_head_dim("head_dim", head_dim, self._dtype)
        check_head_dim("v_dim", v_dim, self._dtype)

        self._tokens = {"k": (heads, head_dim), "v": (heads, v_dim)}
        page = {"k_cache": (block_size, head_dim, self._dtype), "v_cache": (block_size, v_dim, self._dtype)}
        self._format = "nvfp4" if self._dtype is Dtype.nvfp4 else None
        if self._format:
            page = {name: (block_size, nvfp4.row_bytes(width), Dtype.uint8) for name, (_, width, _) in page.items()}
            if any(block_size * heads * width % 16 for _, width, _ in page.values()):
                raise ValueError(f"block_size is {block_size}; nvfp4 needs pages of a multiple of 16 bytes, as with 4")
        if self._dtype not in FLOATS:
            page |= dict.fromkeys(("k_scale", "v_scale"), (block_size, 1, Dtype.fp32))
            page["k_offsets"] = (1, head_dim, Dtype.bf16)
        self._layers = [
            {name: self._empty((pages, rows, heads, width), kind) for name, (rows, width, kind) in page.items()}
            for _ in range(layers)
        ]
        self._bytes = layers * pages * heads * sum(rows * width * kind.itemsize for rows, width, kind in page.values())
        self._pages = Pages(pages, block_size, layers)
        self._uploads: dict[Callable[..., ArrayLike], tuple[object, Any]] = {}
        self._order = StreamOrder(self._library, self._device) if self._gpu else None
        self._implied_dtype = self._layers[0]["k_cache"].dtype if dtype is None else None

    @property
    def lengths(self) -> dict[Hashable, int]:
        """A dict of each sequence's length, in the layer where it is longest."""
        return {name: holding.longest for name, holding in self._pages.holdings.items()}

    @property
    def free_pages(self) -> int:
        """The number of pages that no sequence holds."""
        return len(self._pages.unused)

    def append(
        self, sequences: Sequence[Hashable], k: Any, v: Any, *, layer: int = 0, counts: Sequence[int] | None = None
    ) -> None:
        """Add tokens to one layer of some sequences. A new name starts a sequence.

        Notation:
            B: sequences in the batch.
            S: tokens per sequence.
            Hk: KV heads.
            D: the head size.
            T: tokens of all sequences together.

        Args:
            sequences: a list of B different names, such as strings or integers.
            k, v: [B, Hk, D] for one token per sequence, [B, S, Hk, D], or [T, Hk, D] with `counts`. The last axis of v
                is `v_dim`.
            layer: the index of the layer.
            counts: a list of B integers. How many of the T tokens belong to each sequence, which may be 0.

        Raises:
            MemoryError: too few pages are free. The cache is then unchanged, as after any other error.
            TypeError: a name or an array has the wrong type, or k or v would be rounded to a dtype taken from `like`.
            ValueError: a shape does not fit, a name is repeated, or `layer` is out of range.
            RuntimeError: a graph is being captured.
        """
        names, arrays = _names(sequences), self._arrays(layer)
        if len(set(names)) < len(names):
            raise ValueError(f"sequences lists {max(names, key=names.count)!r} more than once; names need to differ")
        each, leading = _counts("k", k, len(names), counts), tuple(k.shape[:-2])
        for name, array in (("k", k), ("v", v)):
            if _shape(name, array) != (needed := (*leading, *self._tokens[name])):
                raise ValueError(f"{name} has the shape {list(array.shape)}; it needs {list(needed)} for this cache")
            if self._implied_dtype is not None and array.dtype is not self._implied_dtype:
                self._check_not_rounded(name, array)

        # Until the commit, all writes go to slots that no sequence counts as its own.
        growth, size = self._pages.plan(names, each, layer), self._pages.block_size
        if growth.copies:
            self._copy_pages(growth)
        ends = [(held.pages, held.lengths[layer]) for held in growth.holdings.values()]
        tokens = {"k": k, "v": v, "slots": self._on_device(_newest_slots, ends, each, size, leading)}
        if "k_offsets" in arrays:
            if any(0 < count == end for (_, end), count in zip(ends, each, strict=True)):
                FIND_OFFSETS(
                    {"k": k, "spans": self._on_device(_new_spans, ends, each), "k_offsets": arrays["k_offsets"]}, {}
                )
            first_pages = self._on_device(_first_pages, [row[:1] for row, _ in ends], each, leading)
            for part in _as_rows(**tokens, first_pages=first_pages):
                APPEND_LESS_OFFSETS(part | arrays, {"kv_format": self._format})
        else:
            for part in _as_rows(**tokens):
                append_kv(**part, **arrays)
        self._pages.commit(growth)

    def attend(
        self,
        sequences: Sequence[Hashable],
        q: Any,
        *,
        layer: int = 0,
        counts: Sequence[int] | None = None,
        **keywords: Any,
    ) -> Any:
        """Run `paged_attention` from the newest tokens of some sequences. Append them to this layer first.

        If all the sequences start with the same full pages, as forks do, it passes their tokens as `shared_prefix`.

        Notation:
            B: sequences in the batch.
            Sq: query tokens per sequence.
            Hq: query heads.
            D: the head size.
            T: tokens of all sequences together.

        Args:
            sequences: a list of B names.
            q: [B, Hq, D] for one token per sequence, [B, Sq, Hq, D], or [T, Hq, D] with `counts`.
            layer: the index of the layer.
            counts: a list of B integers. How many of the T tokens belong to each sequence.
            **keywords: those of `paged_attention` that do not describe the cache, such as `window` or `return_lse`.

        Returns:
            out, of q's shape with a last axis of `v_dim`. With `return_lse`, (out, lse).

        Raises:
            TypeError: an argument has the wrong type or dtype, or a keyword describes the cache, such as `k_scale`.
            ValueError: a name is unknown, a shape does not fit, or the layer has missed an `append`. With
                `causal=False`, a layer has missed one only if it is empty while another is not.
            RuntimeError: a graph is being captured.
        """
        holdings, arrays = self._pages.of_all(_names(sequences)), self._arrays(layer)
        each, lengths = _counts("q", q, len(holdings), counts), [held.lengths[layer] for held in holdings]
        if refused := keywords.keys() & OWN_KEYWORDS:
            raise TypeError(f"attend takes no {listed(sorted(refused))}; the cache and counts describe the tokens")
        if lengths != [held.longest for held in holdings] or any(map(operator.lt, lengths, each)):
            for name, held, count in zip(sequences, holdings, each, strict=True):
                _check_appended(name, held, layer, count, keywords)
        rows = [held.pages for held in holdings]
        given = {
            "block_table": self._on_device(_table, rows),
            "seq_lens": self._on_device(np.asarray, lengths),
            "max_seqlen_k": max(lengths, default=0),
            "shared_prefix": self._pages.shared_prefix(rows, lengths) or None,
        }
        if counts is not None:
            given |= {"cu_seqlens_q": self._on_device(np.cumsum, [0, *each]), "max_seqlen_q": max(each, default=0)}
        if "k_offsets" in arrays:
            given |= {"k_scale": ScalesAndOffsets(arrays["k_scale"], arrays["k_offsets"]), "v_scale": arrays["v_scale"]}
        return paged_attention(q, arrays["k_cache"], arrays["v_cache"], kv_format=self._format, **given | keywords)

    def fork(self, parent: Hashable, child: Hashable, length: int | None = None) -> None:
        """Start the sequence `child` with the tokens of `parent`. They share their pages, copy-on-write.

        With `length`, the child gets only the first `length` tokens. In a layer that has fewer, it gets them all.

        Raises:
            TypeError: a name has the wrong type, or `length` is not an integer.
            ValueError: `parent` is unknown, `child` already exists, or `length` is negative or beyond `parent`.
        """
        parent, child = _names((parent, child))
        self._pages.fork(parent, child, length)

    def truncate(self, sequence: Hashable, length: int) -> None:
        """Keep the first `length` tokens of a sequence, and free the later pages that no other sequence uses.

        A layer that has fewer tokens keeps them all. A `length` of 0 leaves an empty sequence. Forks are not affected.

        Raises:
            TypeError: the name has the wrong type, or `length` is not an integer.
            ValueError: `sequence` is unknown, or `length` is negative or beyond the sequence.
        """
        _check_name(sequence)
        self._pages.truncate(sequence, length)

    def free(self, sequence: Hashable) -> None:
        """Forget a sequence, and free those of its pages that no other sequence uses.

        Raises:
            TypeError: the name has the wrong type.
            ValueError: `sequence` is unknown.
        """
        self._pages.free(*_names((sequence,)))

    def __deepcopy__(self, memo: dict[int, Any]) -> "PagedKVCache":
        self._arrays(0)  # so that the current stream has waited for all writes
        twin = copy.copy(self)
        twin._layers = [{name: self._copied(array) for name, array in stored.items()} for stored in self._layers]
        twin._pages = copy.deepcopy(self._pages, memo)
        twin._uploads, twin._order = {}, copy.copy(self._order)
        return twin

    def __repr__(self) -> str:
        pages, lengths, (heads, head_dim), (_, v_dim) = self._pages, self.lengths, *self._tokens.values()
        dims = head_dim if head_dim == v_dim else f"{head_dim}/{v_dim}"
        shown = [f"{name!r}: {length}" for name, length in itertools.islice(lengths.items(), MAX_SHOWN)]
        if len(lengths) > MAX_SHOWN:
            shown.append(f"and {len(lengths) - MAX_SHOWN} more")
        return (
            f"<PagedKVCache {self._dtype} on {f'GPU {self._device}' if self._gpu else 'the CPU'}, "
            f"{self._bytes / 2**20:,.1f} MiB: layers={len(self._layers)}, kv_heads={heads}, head_dim={dims}\n"
            f" {pages.count - self.free_pages} of {pages.count} pages of {pages.block_size} tokens in use, "
            f"{sum(users > 1 for users in pages.users)} shared; lengths={{{', '.join(shown)}}}>"
        )

    def _arrays(self, layer: int) -> dict[str, Any]:
        if check_integer("layer", layer, 0) >= len(self._layers):
            raise ValueError(f"layer is {layer}; it needs to be below num_layers, {len(self._layers)}")
        if self._gpu and self._order:
            stream = self._library.stream(self._device)
            if self._gpu.capture_id(stream) is not None:
                raise RuntimeError("a PagedKVCache keeps its tables on the host, where a graph cannot capture them")
            if stream != self._order.handle:  # a caller cannot order them, not knowing which pages two calls share
                self._order.move_to(stream)
                self._uploads.clear()
        return self._layers[layer]

    def _copy_pages(self, growth: Growth) -> None:
        sides = list(zip(*growth.copies, strict=True))
        sources, destinations = (self._on_device(_all_slots, side, self._pages.block_size) for side in sides)
        for stored in self._layers:
            tokens = {name: array for name, array in stored.items() if name != "k_offsets"}
            copy_kv(**tokens, sources=sources, destinations=destinations, kv_format=self._format)
        if "k_offsets" in self._layers[0]:
            pages = [self._on_device(_all_slots, side, 1) for side in sides]
            for stored in self._layers:
                copy_kv(stored["k_offsets"], stored["k_offsets"], *pages)

    def _check_not_rounded(self, name: str, array: Any) -> None:
        given = view_of(name, array_info(name, array)).dtype
        if given in FLOATS and given is not self._dtype and given.itemsize >= self._dtype.itemsize:
            raise TypeError(
                f"{name} has the dtype {given}, and the cache took {self._dtype} from like; "
                f'give it another dtype, or dtype="{self._dtype}" to have {name} rounded'
            )

    def _empty(self, shape: tuple[int, ...], dtype: Dtype) -> Any:
        with selected(self._gpu):
            return self._library.allocator(shape, dtype, self._device)()[0]

    def _copied(self, array: Any) -> Any:
        """By our own kernel, since CuPy cannot copy FP8."""
        pages, slots, *token = array.shape
        dtype = view_of("a cache", array_info("a cache", array)).dtype
        twin, tokens = self._empty(tuple(array.shape), dtype), array.reshape((pages * slots, *token))
        any_bytes = "uint8_offset" if dtype is Dtype.uint8 else None
        append_kv(tokens, tokens, twin, twin, self._on_device(np.arange, pages * slots), kv_format=any_bytes)
        return twin

    def _on_device(self, make: Callable[..., ArrayLike], *arguments: object) -> Any:
        """The indices that `make` gives. Its last are kept, since every layer of a step needs the same."""
        if make not in self._uploads or self._uploads[make][0] != arguments:
            self._uploads[make] = arguments, self._library.upload(np.asarray(make(*arguments), np.int32), self._device)
        return self._uploads[make][1]


def _names(sequences: Sequence[Hashable]) -> Sequence[Hashable]:
    if not isinstance(sequences, LISTS):
        raise TypeError(f"sequences is a {type(sequences).__name__}; it needs a list of names, even for one")
    if not PLAIN_NAMES.issuperset(map(type, sequences)):
        for name in sequences:
            _check_name(name)
    return sequences


def _check_name(name: object) -> None:
    """As keys of a dict, two equal tensors would be two sequences, and True, 1 and 1.0 would be one."""
    is_integer = isinstance(name, numbers.Integral) and not isinstance(name, bool)
    is_fraction = isinstance(name, float) and math.isfinite(name) and not name.is_integer()  # which equals no integer
    if isinstance(name, tuple | frozenset):
        for part in name:
            _check_name(part)
    elif isinstance(name, bool | np.bool_ | numbers.Number) and not (is_integer or is_fraction):
        raise TypeError(
            f"a name is or holds {name!r}; a number in a name needs to be an integer, or a float that is not whole"
        )
    elif not isinstance(name, Hashable) or not isinstance(name == name, bool | np.bool_):
        raise TypeError(
            f"a name is or holds a {type(name).__name__}, which does not hash by its value; "
            "it needs a string or an integer, as from tolist()"
        )


def _check_appended(name: Hashable, held: Holding, layer: int, count: int, keywords: dict[str, Any]) -> None:
    """Without the causal rule, as in cross-attention, the queries need not be tokens of the sequence."""
    length, due = held.lengths[layer], held.due(layer)
    are_newest = keywords.get("causal", True) or keywords.get("tree_mask") is not None
    if count and (length < max(count, due) if are_newest else due and not length):
        lack = f"another layer has {due}" if length < due else f"q has {count}"
        raise ValueError(f"layer {layer} has {length} tokens of {name!r}, and {lack}; append to it before attending")


def _shape(name: str, array: Any) -> tuple[int, ...]:
    if not hasattr(array, "shape"):
        raise TypeError(f"{name} is a {type(array).__name__}; it needs an array")
    return tuple(array.shape)


def _counts(name: str, array: Any, sequences: int, counts: Sequence[int] | None) -> list[int]:
    """How many of an array's tokens belong to each sequence."""
    shape = _shape(name, array)
    if counts is None:
        if len(shape) not in (3, 4) or shape[0] != sequences:
            raise ValueError(
                f"{name} has the shape {list(shape)}; it needs [B, H, D] or [B, S, H, D] with B = {sequences}, "
                "the number of sequences, or [T, H, D] with counts"
            )
        return [shape[1] if len(shape) == 4 else 1] * sequences
    if not isinstance(counts, (*LISTS, np.ndarray)) or len(counts) != sequences:
        raise ValueError(f"counts is {counts!r}; it needs a list with an integer for each of the {sequences} sequences")
    each = [check_integer("a count", count, 0) for count in counts]
    if len(shape) != 3 or shape[0] != sum(each):
        raise ValueError(
            f"{name} has the shape {list(shape)}; it needs [T, H, D] with T = {sum(each)}, the sum of counts"
        )
    return each


def _as_rows(**arrays: Any) -> list[dict[str, Any]]:
    """Arrays [B, S, ...] as the fewest slices [T, ...]. Reshaping might copy them, with a kernel that is not ours."""
    if len(shape := arrays["slots"].shape) == 1:
        return [arrays]
    parts = range(shape[0]) if shape[0] <= shape[1] else [np.s_[:, token] for token in range(shape[1])]
    return [{name: array[part] for name, array in arrays.items()} for part in parts]


def _table(rows: list[Row]) -> ArrayLike:
    """Its width is a power of two, so that calls stay warm while sequences grow."""
    table = np.full((len(rows), length_hint("a row", max([NARROWEST_TABLE, *map(len, rows)]))), -1, np.int32)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return table


def _all_slots(pages: Row, size: int) -> ArrayLike:
    return [page * size + offset for page in pages for offset in range(size)]


def _newest_slots(ends: list[tuple[Row, int]], counts: list[int], size: int, shape: tuple[int, ...]) -> ArrayLike:
    tokens = zip(ends, counts, strict=True)
    return np.reshape(
        [row[p // size] * size + p % size for (row, end), n in tokens for p in range(end - n, end)], shape
    )


def _first_pages(starts_of_rows: list[Row], counts: list[int], shape: tuple[int, ...]) -> ArrayLike:
    return np.repeat([row[0] if row else -1 for row in starts_of_rows], counts).reshape(shape)


def _new_spans(ends: list[tuple[Row, int]], counts: list[int]) -> ArrayLike:
    """For each sequence that gets its first tokens: those of k that make its offset, and its first page."""
    sequences = zip(ends, counts, itertools.accumulate(counts), strict=True)
    return [(stop - min(n, AVERAGED_KEYS), stop, row[0]) for (row, end), n, stop in sequences if 0 < n == end]
