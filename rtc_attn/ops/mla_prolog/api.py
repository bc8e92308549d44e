"""All that comes before multi-head latent attention: from hidden states to its query and its cache."""

from typing import Any, NamedTuple

from rtc_attn.core.arguments import Arguments, check_dtype, check_flag, check_shape
from rtc_attn.core.dtypes import INDICES, QUANTIZED
from rtc_attn.core.views import View
from rtc_attn.ops.kv_cache.layout import check_destinations
from rtc_attn.ops.mla.pairs import members, spread
from rtc_attn.ops.mla_prolog.checks import NARROW, check_norm, check_prolog, check_sizes, check_write
from rtc_attn.ops.mla_prolog.launch import launch_prolog
from rtc_attn.ops.mla_prolog.problem import MlaProlog
from rtc_attn.ops.mla_prolog.reference import reference_prolog
from rtc_attn.runtime.host import Host
from rtc_attn.runtime.operation import Operation


class PrologResult(NamedTuple):
    """The named tuple that `mla_prolog` returns.

    Pass its `q` and `q_scale` to `mla_attention` or `sparse_mla_attention` as they are.

    Notation:
        N: query heads.
        Hckv, Dr: the widths of the latent and the rope part.
        Hcq: the width of the compressed query, cq.
        "...": the token axes of the prolog's x.

    Attributes:
        q: the pair [..., N, Hckv] and [..., N, Dr]. The query's latent and rope parts.
        q_scale: fp32 [..., N, 1], the scale of both parts. None without `q_dtype`.
        cq: [..., Hcq], in the dtype of `w_uq`. None without `return_cq`.
        cq_scale: the scale of an 8-bit cq, or else None. fp32 [..., 1], or MXFP8 exponents [..., Hcq / 32].

    Example:
        `help(rtc_attn.mla_prolog)` shows a whole call. Its result unpacks in this order:

        >>> import rtc_attn
        >>> rtc_attn.PrologResult._fields
        ('q', 'q_scale', 'cq', 'cq_scale')
    """

    q: tuple[Any, Any]  # [..., N, Hckv] and [..., N, Dr]
    q_scale: Any  # fp32 [..., N, 1] for both members, or None unless the query is quantised
    cq: Any  # [..., Hcq] in the dtype of w_uq, or None without `return_cq`
    cq_scale: Any  # of an 8-bit cq: fp32 [..., 1], or exponents [..., Hcq / 32] if w_uq has those


def mla_prolog(
    x: Any,
    w_dq: Any,
    w_dkv: Any,
    w_uq: Any,
    w_uk: Any,
    q_gamma: Any,
    kv_gamma: Any,
    cos: Any,
    sin: Any,
    kv_cache: Any,
    slots: Any,
    *,
    x_scale: Any = None,
    w_dq_scale: Any = None,
    w_dkv_scale: Any = None,
    w_uq_scale: Any = None,
    smooth: Any = None,
    q_eps: float = 1e-6,
    kv_eps: float = 1e-6,
    q_factor: float = 1.0,
    kv_factor: float = 1.0,
    k_scale: Any = None,
    kv_format: str | None = None,
    clip_ratio: Any = None,
    q_dtype: Any = None,
    return_cq: bool = False,
) -> PrologResult:
    """Project hidden states to MLA's absorbed query, and write their keys to its cache in place.

    For each token, it computes:

        cq             = q_factor * rms_norm(x @ w_dq, q_gamma, q_eps)
        [nope, rope]   = head h of cq @ w_uq
        q[h]           = (nope @ w_uk[h], rotate(rope))

        [latent, rope] = x @ w_dkv
        key            = (kv_factor * rms_norm(latent, kv_gamma, kv_eps), rotate(rope))

        rotate(v)      = [even, odd] * cos + [-odd, even] * sin, where even = v[0::2] and odd = v[1::2]

    Notation:
        B: sequences in the batch.
        S: tokens per sequence.
        T: tokens of all sequences together.
        pages: pages in the cache.
        block_size: tokens per page.
        slot: a token's place in the cache, page * block_size + offset.
        "...": the token axes, [T] or [B, S].
        N: query heads.
        He: the hidden size, a multiple of 64.
        Hcq: the width of the compressed query cq, a multiple of 64 up to 2048.
        Hckv: the width of the latent part, a multiple of 64 up to 512.
        D: a head's channels without RoPE: 64, 128 or 192.
        Dr: a head's channels with RoPE: 32 or 64.

    Args:
        x: [..., He], the hidden states. bf16, int8 or e4m3. On the CPU, fp32 or fp64 may replace bf16 throughout.
        w_dq, w_dkv: [He, Hcq] and [He, Hckv + Dr], in x's dtype. The down projections.
        w_uq: [Hcq, N * (D + Dr)], in bf16, int8 or e4m3. If it is 8-bit, cq is quantised to the same dtype.
        w_uk: bf16 [N, D, Hckv].
        q_gamma, kv_gamma: bf16 [Hcq] and [Hckv]. The weights of the two RMS norms.
        cos, sin: bf16 [..., Dr], with one row per token.
        kv_cache: [pages, block_size, Hckv + Dr], or any other format of `append_mla_kv` with one KV head. Each part is
            bf16 or 8-bit.
        slots: integers [T] or [B, S]. A token with a negative slot is not cached, but still gets its query. Two tokens
            must not have the same slot.
        x_scale, w_dq_scale, w_dkv_scale, w_uq_scale: required for each 8-bit operand; real value = stored
            value * scale. An fp32 scale is one value, [..., 1] for x, or [out] for a weight of the shape [in, out]. An
            e4m3 operand may instead have MXFP8 exponents, as e8m0 or its bytes: [..., He / 32] for x, or
            [out, in / 32].
        smooth: fp32 [Hcq], which multiplies cq before it is quantised. Fold its inverse into `w_uq`.
        q_eps, kv_eps: the epsilons of the two norms.
        q_factor, kv_factor: numbers that multiply the results of the two norms.
        k_scale, kv_format, clip_ratio: see `help(rtc_attn.append_mla_kv)`. An 8-bit part of the cache requires its
            `k_scale`, unless the rows are packed.
        q_dtype: int8 or e4m3, to quantise the query with a scale per token and head. Its rope part stays bf16, but is
            divided by the same scale.
        return_cq: also return cq as it enters the product with `w_uq`, for an indexer.

    Returns:
        The `PrologResult` (q, q_scale, cq, cq_scale), where q is the pair [..., N, Hckv] and [..., N, Dr]. A member
        that does not apply is None. Pass q and q_scale to `mla_attention` or `sparse_mla_attention`.

    Raises:
        TypeError: an argument has the wrong type or dtype, or a required scale is missing.
        ValueError: shapes or options do not fit together, or a cache is read-only. A slot that is repeated or beyond
            the cache raises it only on the CPU or with RTC_ATTN_CHECK=1.
        SetupError, CompileError: on a GPU, the driver, CuPy or the compiler is missing, or a kernel cannot be built.

    Example:
        >>> import numpy as np
        >>> import rtc_attn
        >>> from ml_dtypes import bfloat16
        >>> def ones(*shape):
        ...     return np.ones(shape, bfloat16)
        >>> T, He, Hcq, Hckv, N, D, Dr = 2, 256, 128, 512, 4, 128, 64
        >>> weights = ones(He, Hcq), ones(He, Hckv + Dr), ones(Hcq, N * (D + Dr)), ones(N, D, Hckv)
        >>> gammas, cos, sin = (ones(Hcq), ones(Hckv)), ones(T, Dr), ones(T, Dr)
        >>> kv_cache = np.zeros((2, 64, Hckv + Dr), bfloat16)
        >>> result = rtc_attn.mla_prolog(ones(T, He), *weights, *gammas, cos, sin, kv_cache, slots=[0, 64])
        >>> [part.shape for part in result.q]
        [(2, 4, 512), (2, 4, 64)]
        >>> rtc_attn.mla_attention(result.q, kv_cache, [[0], [1]], [1, 1], scale=(D + Dr) ** -0.5).shape
        (2, 4, 512)
    """
    arrays = {
        "x": x,
        "w_dq": w_dq,
        "w_dkv": w_dkv,
        "w_uq": w_uq,
        "w_uk": w_uk,
        "q_gamma": q_gamma,
        "kv_gamma": kv_gamma,
        "cos": cos,
        "sin": sin,
        **spread("kv_cache", kv_cache),
        "slots": slots,
        "x_scale": x_scale,
        "w_dq_scale": w_dq_scale,
        "w_dkv_scale": w_dkv_scale,
        "w_uq_scale": w_uq_scale,
        "smooth": smooth,
        **spread("k_scale", k_scale),
        "clip_ratio": clip_ratio,
    }
    options = {
        "q_eps": q_eps,
        "kv_eps": kv_eps,
        "q_factor": q_factor,
        "kv_factor": kv_factor,
        "kv_format": kv_format,
        "q_dtype": q_dtype,
        "return_cq": return_cq,
    }
    results = MLA_PROLOG(arrays, options)
    return PrologResult((results["query"], results["query_rope"]), *map(results.get, ("q_scale", "cq", "cq_scale")))


def _check(
    args: Arguments,
    q_eps: object,
    kv_eps: object,
    q_factor: object,
    kv_factor: object,
    kv_format: object,
    q_dtype: object,
    return_cq: object,
) -> MlaProlog[View]:
    sizes = check_sizes(args)
    slots = args.array("slots", INDICES, "[T]", "[B, S]")
    check_shape(slots, (sizes.tokens,) if slots.ndim == 1 else sizes.leading, "with one slot for each token of x")
    norms = (
        check_norm(args, "q_gamma", sizes.q_rank, sizes.wide, q_eps=q_eps, q_factor=q_factor),
        check_norm(args, "kv_gamma", sizes.latent_dim, sizes.wide, kv_eps=kv_eps, kv_factor=kv_factor),
    )
    dtype = sizes.wide if q_dtype is None else check_dtype("q_dtype", q_dtype, (sizes.wide, *NARROW))
    write = check_write(args, sizes, kv_format, slots)
    names = members(args, "k_scale")
    for name, part in ((names[0], write.latent), (names[-1], write.rope)):
        if part.values.dtype in QUANTIZED and part.scale is None:
            raise TypeError(f"{name} is None; {part.values.name} is {part.values.dtype}, so it needs a scale")
    return check_prolog(args, sizes, norms, write, dtype, check_flag("return_cq", return_cq), sizes.leading)


def _check_indices(problem: MlaProlog[View], host: Host) -> None:
    check_destinations(host(problem.write.slots).ravel(), problem.write.latent.values)


MLA_PROLOG = Operation(
    _check,
    launch_prolog,
    reference_prolog,
    _check_indices,
    name="mla_prolog",
    index_lists=("slots",),
    float_lists=("k_scale",),
    results=("query", "query_rope", "q_scale", "cq", "cq_scale"),
    writes=("kv_cache",),
)
