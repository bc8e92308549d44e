"""From the arguments of `select_keys` to its problem."""

from rtc_attn.core.arguments import Arguments, check_broadcast, check_shape, check_size
from rtc_attn.core.dtypes import BYTE_DTYPES, Dtype, find_dtype
from rtc_attn.core.limits import check_head_dim, check_limit
from rtc_attn.core.views import View
from rtc_attn.errors import listed
from rtc_attn.ops.attention.batch import check_lengths, check_paged_batch, check_pages
from rtc_attn.ops.attention.checks import check_keys_match, query_dtypes
from rtc_attn.ops.operands import check_out, check_stored
from rtc_attn.ops.select_keys.problem import SelectKeys
from rtc_attn.runtime.host import Host

DEEPGEMM = "deepgemm"  # a page holds all its e4m3 keys, and then an fp32 scale for each
CACHE_LAYOUTS = "[pages, block_size, D]", "[pages, block_size, 1, D]"


def check_select_keys(args: Arguments, *, topk: object, kv_format: object, causal: object) -> SelectKeys[View]:
    layouts = ["[T, H, D] with cu_seqlens_q"] if "cu_seqlens_q" in args.given else ["[B, H, D]", "[B, Sq, H, D]"]
    q = args.array("q", query_dtypes(args), *layouts)
    k, k_scale = _check_packed_cache(args) if kv_format == DEEPGEMM else _check_cache(args, kv_format)
    _check_heads(args, q, k)
    batch, table = check_paged_batch(args, q, k, causal, None, None)
    check_limit(q.name, batch.q_rows * batch.q_len, "tokens")
    weights = check_shape(args.array("weights", [Dtype.fp32]), q.shape[:-1], f"to match {q.name}")
    out = check_out(args, (*q.shape[:-2], check_size("topk", topk)), [Dtype.int32], None, Dtype.int32)
    q_scale = _check_scale(args, "q_scale", q)

    def with_token_axis(view: View) -> View:
        return view if q.ndim == 4 else view.with_axis(1)

    q_scale = with_token_axis(q_scale) if isinstance(q_scale, View) else q_scale
    return SelectKeys(
        batch, table, with_token_axis(q), q_scale, with_token_axis(weights), k, k_scale, with_token_axis(out)
    )


def _without_head(cache: View) -> View:
    if cache.ndim == 4 and cache.shape[2] != 1:
        raise ValueError(f"{cache.name} has {cache.shape[2]} heads; it needs one key per token, for all heads")
    if not cache.shape[1]:
        raise ValueError(f"{cache.name} has the shape {list(cache.shape)}; it needs at least one slot in a page")
    check_limit(cache.name, cache.shape[1], "slots in a page")
    return cache.relaid((*cache.shape[:2], cache.shape[-1]), (*cache.strides[:2], cache.strides[-1]))


def _check_cache(args: Arguments, kv_format: object) -> tuple[View, View | float]:
    is_bytes = args.array("k_cache", list(Dtype)).dtype is Dtype.uint8
    if is_bytes and find_dtype(kv_format) not in BYTE_DTYPES:
        formats = listed([DEEPGEMM, *BYTE_DTYPES])
        raise TypeError(f"k_cache is uint8, so kv_format needs to say what it holds: {formats}. It is {kv_format!r}")
    given = check_stored(args, "k_cache", kv_format, *CACHE_LAYOUTS)
    k, scale = _without_head(given), _check_scale(args, "k_scale", given)
    return k, scale.relaid(scale.shape[:2], scale.strides[:2]) if isinstance(scale, View) else scale


def _check_packed_cache(args: Arguments) -> tuple[View, View]:
    if "k_scale" in args.given:
        raise ValueError(f'k_scale was given with kv_format="{DEEPGEMM}", whose pages hold their own scales')
    cache = _without_head(args.array("k_cache", [Dtype.uint8], *CACHE_LAYOUTS))
    pages, block_size, row_bytes = cache.shape
    head_dim, page_stride = row_bytes - 4, cache.strides[0]
    check_head_dim(f"the head size of {cache.name}, a row less its 4 bytes of scale,", head_dim, Dtype.fp8_e4m3)
    if cache.size and (cache.strides[2] != 1 or (block_size > 1 and cache.strides[1] != row_bytes)):
        raise ValueError(f"{cache.name} has the byte strides {cache.strides}; each page needs to be contiguous")
    keys, scales = cache.relaid((pages, block_size * row_bytes), (page_stride, 1)).split(1, block_size * head_dim)
    return (
        keys.reinterpreted(Dtype.fp8_e4m3).relaid((pages, block_size, head_dim), (page_stride, head_dim, 1)),
        scales.reinterpreted(Dtype.fp32).relaid((pages, block_size), (page_stride, 4)),
    )


def _check_scale(args: Arguments, name: str, stored: View) -> View | float:
    """With a value for each row of `stored`, unless it is a number."""
    scale, rows = args.scale(name), stored.shape[:-1]
    if not isinstance(scale, View):
        return 1.0 if scale is None else scale
    if scale.size == 1:
        return check_broadcast(scale.relaid((), ()), rows)
    if scale.ndim == stored.ndim and scale.shape[-1] == 1:
        scale = scale.relaid(scale.shape[:-1], scale.strides[:-1])
    if scale.ndim != len(rows):
        raise ValueError(
            f"{name} has the shape {list(scale.shape)}; it needs one value, or one for each row of {stored.name}, as "
            f"{list(rows)} or {[*rows, 1]}"
        )
    return check_broadcast(scale, rows)


def _check_heads(args: Arguments, q: View, k: View) -> None:
    check_keys_match(q, k)
    if not q.shape[-2]:
        raise ValueError(f"{q.name} has the shape {list(q.shape)}; it needs at least one head")
    check_limit(q.name, q.shape[-2], "heads")
    for view in (q, k):
        check_head_dim(f"the head size of {view.name}", view.shape[-1], view.dtype)
        if args.chip:
            args.chip.target.check_multiplies(view.name, view.dtype)


def check_key_pages(problem: SelectKeys[View], host: Host) -> None:
    check_lengths(batch := host(problem.batch))
    check_pages(batch, host(problem.block_table), problem.block_table.name, *problem.k.shape[:2])
