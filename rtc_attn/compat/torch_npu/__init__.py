"""The MLA prolog of Ascend's torch_npu."""

from collections.abc import Callable
from typing import Any

from rtc_attn.compat.scalars import scalars
from rtc_attn.compat.torch_npu.prolog import PROLOG

__all__ = ["npu_mla_prolog_v3", "npu_mla_prolog_v3_functional"]

_RESULTS = ("query", "query_rope", "q_scale", "cq", "cq_scale")


def _form(name: str, is_functional: bool) -> Callable[..., tuple[Any, ...]]:
    returned = (*_RESULTS, "new_kv_cache", "new_kr_cache") if is_functional else _RESULTS

    def call(
        token_x: Any,
        weight_dq: Any,
        weight_uq_qr: Any,
        weight_uk: Any,
        weight_dkv_kr: Any,
        rmsnorm_gamma_cq: Any,
        rmsnorm_gamma_ckv: Any,
        rope_sin: Any,
        rope_cos: Any,
        kv_cache: Any,
        kr_cache: Any,
        *,
        cache_index: Any = None,
        dequant_scale_x: Any = None,
        dequant_scale_w_dq: Any = None,
        dequant_scale_w_uq_qr: Any = None,
        dequant_scale_w_dkv_kr: Any = None,
        quant_scale_ckv: Any = None,
        quant_scale_ckr: Any = None,
        smooth_scales_cq: Any = None,
        actual_seq_len: Any = None,
        k_nope_clip_alpha: Any = None,
        rmsnorm_epsilon_cq: float = 1e-05,
        rmsnorm_epsilon_ckv: float = 1e-05,
        cache_mode: str = "PA_BSND",
        query_norm_flag: bool = False,
        weight_quant_mode: int = 0,
        kv_cache_quant_mode: int = 0,
        query_quant_mode: int = 0,
        ckvkr_repo_mode: int = 0,
        quant_scale_repo_mode: int = 0,
        tile_size: int = 128,
        qc_qr_scale: float = 1.0,
        kc_scale: float = 1.0,
        token_x_dtype: Any = None,
        weight_dq_dtype: Any = None,
        weight_uq_qr_dtype: Any = None,
        weight_dkv_kr_dtype: Any = None,
        kv_cache_dtype: Any = None,
    ) -> tuple[Any, ...]:
        """torch_npu's MLA prolog: `rtc_attn.mla_prolog` with Ascend's arguments and numbered modes.

        `npu_mla_prolog_v3` writes to both caches. `npu_mla_prolog_v3_functional` leaves them unchanged, and returns
        updated copies. Unlike upstream, all weights are row-major and not FRACTAL_NZ, and there is no HiFloat8. The
        arguments not listed here have upstream's meaning.

        Notation:
            B: sequences in the batch.
            S: tokens per sequence.
            T: tokens of all sequences together.
            pages: pages in the cache.
            P: tokens per page.
            "...": the token axes, [T] or [B, S].
            He: the hidden size.
            N: query heads.
            Hcq, Hckv: the width of the compressed query, and of the latent part.
            D, Dr: a head's channels without RoPE, and with it.

        Args:
            token_x: [..., He].
            weight_dq, weight_dkv_kr: [He, Hcq] and [He, Hckv + Dr].
            weight_uq_qr, weight_uk: [Hcq, N * (D + Dr)] and [N, D, Hckv].
            rmsnorm_gamma_cq, rmsnorm_gamma_ckv: [Hcq] and [Hckv].
            rope_sin, rope_cos: [..., Dr]. Note that sin comes before cos.
            kv_cache, kr_cache: [pages, P, 1, Hckv] and [pages, P, 1, Dr] in the default modes.
            weight_quant_mode: 0 is bf16; 1 has an int8 `weight_uq_qr`; 2 is int8; 3 is MXFP8; 4 is e4m3.
            kv_cache_quant_mode: 0 is bf16; 1 has one scale, and quantises the query too; 2 has a scale per channel; 3
                packs rows of 656 bytes into `kv_cache`.
            quant_scale_ckv, quant_scale_ckr: stored value = real value * scale, so attention takes their inverses as
                `k_scale`.
            cache_mode, cache_index: "PA_BSND" or "PA_NZ" with a slot per token; "PA_BLK_BSND" or "PA_BLK_NZ" with the
                pages of each sequence; "BSND" or "TND" with None. An index out of range is skipped.
            actual_seq_len: [B], cumulative lengths with no leading 0, for a "BLK" mode with a `token_x` of [T, He].

        Returns:
            (query, query_rope, dequant_scale_q_nope, query_norm, dequant_scale_q_norm), where query is [..., N, Hckv]
            and query_rope is [..., N, Dr]. A result that does not apply has the shape (0,). The functional form returns
            the two updated caches as two more items.

        Raises:
            TypeError: an argument has the wrong type or dtype.
            ValueError: shapes or modes do not fit together, a scale is given that the modes do not use, or HiFloat8 is
                asked for.

        Example:
            >>> import numpy as np
            >>> from ml_dtypes import bfloat16
            >>> from rtc_attn.compat.torch_npu import npu_mla_prolog_v3, npu_mla_prolog_v3_functional
            >>> def ones(*shape):
            ...     return np.ones(shape, bfloat16)
            >>> T, He, Hcq, Hckv, N, D, Dr = 2, 256, 128, 512, 4, 128, 64
            >>> weights = ones(He, Hcq), ones(Hcq, N * (D + Dr)), ones(N, D, Hckv), ones(He, Hckv + Dr)
            >>> caches = ones(2, 64, 1, Hckv), ones(2, 64, 1, Dr)
            >>> arguments = ones(T, He), *weights, ones(Hcq), ones(Hckv), ones(T, Dr), ones(T, Dr), *caches
            >>> [x.shape for x in npu_mla_prolog_v3(*arguments, cache_index=[19, 72])]
            [(2, 4, 512), (2, 4, 64), (0,), (0,), (0,)]
            >>> *results, new_kv_cache, new_kr_cache = npu_mla_prolog_v3_functional(*arguments, cache_index=[19, 72])
        """
        arrays = {
            "token_x": token_x,
            "weight_dq": weight_dq,
            "weight_uq_qr": weight_uq_qr,
            "weight_uk": weight_uk,
            "weight_dkv_kr": weight_dkv_kr,
            "rmsnorm_gamma_cq": rmsnorm_gamma_cq,
            "rmsnorm_gamma_ckv": rmsnorm_gamma_ckv,
            "rope_sin": rope_sin,
            "rope_cos": rope_cos,
            "kv_cache": kv_cache,
            "kr_cache": kr_cache,
            "cache_index": cache_index,
            "dequant_scale_x": dequant_scale_x,
            "dequant_scale_w_dq": dequant_scale_w_dq,
            "dequant_scale_w_uq_qr": dequant_scale_w_uq_qr,
            "dequant_scale_w_dkv_kr": dequant_scale_w_dkv_kr,
            "quant_scale_ckv": quant_scale_ckv,
            "quant_scale_ckr": quant_scale_ckr,
            "smooth_scales_cq": smooth_scales_cq,
            "actual_seq_len": actual_seq_len,
            "k_nope_clip_alpha": k_nope_clip_alpha,
        }
        options = {
            "is_functional": is_functional,
            "rmsnorm_epsilon_cq": rmsnorm_epsilon_cq,
            "rmsnorm_epsilon_ckv": rmsnorm_epsilon_ckv,
            "cache_mode": cache_mode,
            "query_norm_flag": query_norm_flag,
            "weight_quant_mode": weight_quant_mode,
            "kv_cache_quant_mode": kv_cache_quant_mode,
            "query_quant_mode": query_quant_mode,
            "ckvkr_repo_mode": ckvkr_repo_mode,
            "quant_scale_repo_mode": quant_scale_repo_mode,
            "tile_size": tile_size,
            "qc_qr_scale": qc_qr_scale,
            "kc_scale": kc_scale,
            "token_x_dtype": token_x_dtype,
            "weight_dq_dtype": weight_dq_dtype,
            "weight_uq_qr_dtype": weight_uq_qr_dtype,
            "weight_dkv_kr_dtype": weight_dkv_kr_dtype,
            "kv_cache_dtype": kv_cache_dtype,
        }
        results = PROLOG(arrays, scalars(options))
        return tuple(results[name] for name in returned)

    call.__name__ = call.__qualname__ = name
    return call


npu_mla_prolog_v3 = _form("npu_mla_prolog_v3", is_functional=False)
npu_mla_prolog_v3_functional = _form("npu_mla_prolog_v3_functional", is_functional=True)
