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
    """`q` and `q_scale` are those of `mla_attention` and `sparse_mla_attention`."""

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
    """Project hidden states to the absorbed query of MLA, and store their keys in its cache, in place.

        cq = q_factor * rms_norm(x @ w_dq)          [nope, rope] of head h = cq @ w_uq
        q[h] = (nope @ w_uk[h], rotate(rope))
        [latent, rope] = x @ w_dkv                  key = (kv_factor * rms_norm(latent), rotate(rope))

    Rotation reads adjacent pairs and writes two halves: rotate(x) = [even, odd] * cos + [-odd, even] * sin.

    Args:
        x: [T, He] or [B, S, He]; bf16, int8 or e4m3. He is a multiple of 64.
        w_dq, w_dkv: [He, Hcq] and [He, Hckv + Dr], in x's dtype. Hcq and Hckv are multiples of 64, up to 2048 and 512.
        w_uq: [Hcq, N * (D + Dr)]; bf16, int8 or e4m3. If it is 8-bit, cq is quantised to its type on the way.
        w_uk: bf16 [N, D, Hckv]. D is 64, 128 or 192.
        q_gamma, kv_gamma: bf16 [Hcq] and [Hckv], the weights of the norms, to which `q_eps` and `kv_eps` belong.
        cos, sin: bf16 [..., Dr], a row for each token. Dr is 32 or 64.
        kv_cache, k_scale, kv_format, clip_ratio: as for `append_mla_kv`, with one head. An 8-bit part that is not
            in packed rows requires its scale.
        slots: [T] or [B, S], each page * block_size + offset. A negative one is skipped, and none may repeat.
        x_scale, w_dq_scale, w_dkv_scale, w_uq_scale: for each of those that is 8-bit; real = stored * scale. Either
            fp32, [..., 1] for x and [out] for a weight, or one value. Or, for e4m3, MXFP8's exponents: an e8m0 or uint8
            for every 32 values along the summed axis, [..., He / 32] for x and [out, in / 32] for a weight.
        smooth: fp32 [Hcq], which multiplies cq before it is quantised. Fold its inverse into `w_uq`.
        q_dtype: int8 or e4m3, to quantise the query with a scale for each head of each token. Its rope part stays bf16.
        return_cq: also return cq as it enters the second product, for an indexer.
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
