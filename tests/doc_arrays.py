"""What the examples of the docs take as given: for each page and heading, code that runs ahead of its first example.

`normal` (bf16), `zeros` and `ints` make arrays on the back end under test.
"""

DENSE = "q, k, v = normal(2, 20, 8, 64), normal(2, 20, 2, 64), normal(2, 20, 2, 64)\n"
PAGED = """
q, k_cache, v_cache = normal(2, 8, 64), normal(4, 16, 2, 64), normal(4, 16, 2, 64)
table, seq_lens = ints([[0, 1], [2, 3]]), ints([20, 9])
"""
LATENT = "q, kv_cache, table, seq_lens = normal(2, 4, 576), normal(2, 64, 576), ints([[0], [1]]), ints([20, 9])\n"
LATENT_8 = "latent8, rope16 = zeros((2, 64, 512), 'float8_e4m3fn'), normal(2, 64, 64)\n"
PROLOG = """
x, w_dq, w_dkv, w_uq, w_uk = normal(2, 64), normal(64, 64), normal(64, 576), normal(64, 4 * 192), normal(4, 128, 512)
q_gamma, kv_gamma, cos, sin, slots = normal(64), normal(512), normal(2, 64), normal(2, 64), ints([19, 72])
"""
ONE_RANK = "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)"

# The edits that let examples for several processes, or for PyTorch on a GPU, run quickly in one on the CPU.
PAGED_8 = """
k8, v8 = (zeros(k_cache.shape, "int8") for _ in "kv")
k_scales, v_scales = (zeros((4, 16, 2, 1), "float32") for _ in "kv")
"""

ON_THE_CPU = {
    "distributed.md": {
        'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))': "",
        'dist.init_process_group("nccl")': ONE_RANK,
        '"cuda"': '"cpu"',
        "65536": "16",
    },
    "pytorch.md": {
        ".cuda()": "",
        '"cuda"': '"cpu"',
        "max_new_tokens=20": "max_new_tokens=2",
        'mode="reduce-overhead"': 'backend="eager"',
    },
}

GIVEN = {
    "api.md": {
        "paged_attention": PAGED,
        "attention": DENSE + "packed, starts = [x[0] for x in (q, k, v)], ints([0, 7, 20])",
        "mla_attention": LATENT + LATENT_8 + "q_nope, q_rope, latent_scale = q[..., :512], q[..., 512:], 0.1",
        "sparse_mla_attention": LATENT,
        "mla_prolog": LATENT + PROLOG + "cache, block_table = kv_cache, table",
        "block_attention": PAGED
        + "prompts, tokens, bias, starts = normal(29, 768), normal(2, 768), normal(768), ints([0, 20, 29])\n"
        + "cos, sin = normal(32, 32), normal(32, 32)\n"
        + PAGED_8,
        "append_kv": PAGED + PAGED_8 + "k, v = normal(3, 2, 64), normal(3, 2, 64)",
        "append_mla_kv": LATENT_8
        + "kv, latent, rope, cache, slots = normal(2, 576), normal(2, 512), normal(2, 64), normal(2, 64, 576), [3, 4]\n"
        + "scales, rows = zeros((2, 64, 1), 'float32'), zeros((2, 64, 656), 'uint8')",
        "copy_kv and gather_kv": PAGED,
        "cache_slots": PAGED
        + "q, k, v, starts = normal(6, 8, 64), normal(6, 2, 64), normal(6, 2, 64), ints([0, 5, 6])",
        "apply_rope": "x, cos, sin = normal(2, 2, 8, 64), normal(32, 32), normal(32, 32)",
        "plan_decode": PAGED,
        "merge_states": DENSE,
        "quantize and dequantize": PAGED,
    },
    "masks.md": {"Column masks": "q = k = v = normal(1, 1024, 1, 64)"},
    "variants.md": {"Variants": DENSE},
    "distributed.md": {
        "Decode": PAGED
        + "q, positions, n, rank, local_lens = normal(2, 3, 8, 64), ints([[17, 18, 19], [6, 7, 8]]), 1, 0, seq_lens\n"
        + "from rtc_attn.integrations.distributed import sharded_paged_attention\n"
        + ONE_RANK
    },
    "pytorch.md": {"torch.compile": PAGED + "k, v = normal(2, 2, 64), normal(2, 2, 64)"},
    "moving/flash-attn.md": {
        "Moving from FlashAttention-3": PAGED
        + "q, k, v, lengths = normal(2, 1, 8, 64), normal(2, 1, 2, 64), normal(2, 1, 2, 64), seq_lens"
    },
    "moving/flash-mla.md": {
        "Moving from FlashMLA": LATENT + "q, k_cache, lengths = q[:, None], kv_cache[:, :, None], seq_lens"
    },
    "moving/paddle.md": {
        "Moving from Paddle": DENSE + "query, key, value, startend_row_indices = q, k, v, ints([[[[20]] * 20]] * 2)"
    },
    "moving/aiter.md": {
        "Moving from aiter": PAGED
        + "query, key_cache, value_cache, block_tables, context_lens = q, k_cache, v_cache, table, seq_lens\n"
        + "out, workspace_buffer, max_context_len = normal(2, 8, 64), normal(2048), 20\n"
        + "scale = k_scale = v_scale = 0.125"
    },
    "moving/torch-npu.md": {
        "Moving from torch_npu": PROLOG
        + "token_x, weight_dq, weight_uq_qr, weight_uk, weight_dkv_kr = x, w_dq, w_uq, w_uk, w_dkv\n"
        + "rmsnorm_gamma_cq, rmsnorm_gamma_ckv, rope_sin, rope_cos = q_gamma, kv_gamma, sin, cos\n"
        + "kv_cache, kr_cache = normal(2, 64, 1, 512), normal(2, 64, 1, 64)"
    },
}
