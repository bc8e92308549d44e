"""Our cases as the arguments of torch_npu and AITER."""

import numpy as np

from tests.support.arrays import filled, junk
from tests.support.oracle import BF16, INT8
from tests.support.prolog_cases import F32, PER_TOKEN, Exact, draw

PAGES, PAGE_SIZE = 9, 4
NPU_NAMES = {
    **{"x": "token_x", "w_dq": "weight_dq", "w_uq": "weight_uq_qr", "w_uk": "weight_uk", "w_dkv": "weight_dkv_kr"},
    **{"q_gamma": "rmsnorm_gamma_cq", "kv_gamma": "rmsnorm_gamma_ckv", "sin": "rope_sin", "cos": "rope_cos"},
    **{"x_scale": "dequant_scale_x", "w_dq_scale": "dequant_scale_w_dq", "w_uq_scale": "dequant_scale_w_uq_qr"},
    **{"w_dkv_scale": "dequant_scale_w_dkv_kr", "smooth": "smooth_scales_cq", "q_factor": "qc_qr_scale"},
    **{"kv_factor": "kc_scale", "q_eps": "rmsnorm_epsilon_cq", "kv_eps": "rmsnorm_epsilon_ckv"},
}


def npu_arguments(weights, kv_mode, leading=(2, 3), rows=(PAGES, PAGE_SIZE)):
    """Upstream's arguments, with shuffled slots, and the oracle for them."""
    a, rng = draw(weights, int(np.prod(leading))), np.random.default_rng(3)
    exact, narrow = Exact(a), a["w_uq"].dtype
    a = a | {name: a[name].reshape(*leading, a[name].shape[1]) for name in PER_TOKEN if name != "x_scale"}
    given = {NPU_NAMES[name]: x for name, x in a.items()} | {
        "kv_cache": filled((*rows, 1, 656 if kv_mode == 3 else 512), narrow if kv_mode else BF16),
        "kr_cache": filled((0,) if kv_mode == 3 else (*rows, 1, 64), INT8 if kv_mode == 2 else BF16),
        "cache_index": rng.permutation(PAGES * PAGE_SIZE)[: len(exact.cq)].reshape(leading),
        "query_norm_flag": True,
        "weight_quant_mode": weights,
        "kv_cache_quant_mode": kv_mode,
    }
    if kv_mode == 1:
        given |= {"query_quant_mode": 1, "quant_scale_ckv": np.array([15], F32)}
    elif kv_mode == 2:
        given |= {f"quant_scale_{n}": rng.uniform(10, 15, (1, w)).astype(F32) for n, w in (("ckv", 512), ("ckr", 64))}
    elif kv_mode == 3:
        given |= {"ckvkr_repo_mode": 1, "quant_scale_repo_mode": 1}
        given |= {"k_nope_clip_alpha": np.array([0.875], F32)} if narrow == INT8 else {}
    return given, exact


def aiter_arguments(inputs, **changes):
    """In upstream's order, with a workspace of exactly upstream's size."""
    q, k, v, table, lengths = inputs.args
    q, mtp, longest, get = q.reshape(-1, *q.shape[-2:]), changes.get("mtp", 1), int(lengths.max()), inputs.keywords.get
    workspace = np.empty(len(lengths) * mtp * q.shape[1] * -(-longest // 256) * (q.shape[2] * 2 + 8), np.uint8)
    unread = np.array([np.nan], np.float32)
    return {
        "out": junk(q.shape, q.dtype),
        "workspace_buffer": workspace,
        "query": q,
        "key_cache": k,
        "value_cache": v,
        "scale": q.shape[2] ** -0.5,
        "block_tables": table,
        "cu_query_lens": get("cu_seqlens_q"),
        "context_lens": lengths,
        "max_context_len": longest,
        "alibi_slopes": get("alibi_slopes"),
        "kv_cache_dtype": "auto" if k.itemsize == 2 else "fp8",
        "kv_cache_layout": inputs.case.layout,
        "logits_soft_cap": get("softcap", 0.0),
        "k_scale": get("k_scale", unread),
        "v_scale": get("v_scale", unread),
    } | changes
