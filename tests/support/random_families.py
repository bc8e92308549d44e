"""Families of random cases. Those of one family share a few kernels, and its name is part of their seeds."""

import functools
import traceback

import numpy as np

from tests.support import random_rows
from tests.support.backends import LACKS_BF16
from tests.support.oracle import BF16, E4M3, E4M3_FNUZ, E5M2, FP16, INT8, UINT8
from tests.support.random_attention import decode, fp8_prefill, masked, packed, prefill
from tests.support.random_backward import backward
from tests.support.random_block import block
from tests.support.random_draws import Draws, Scattered
from tests.support.random_mla import dense, prolog, sparse

family = functools.partial
# Other tests build all of their kernels for the emulator too.
QUICK = {
    "decode": decode,
    "decode_extras": family(decode, mods="computed"),
    "prefill": prefill,
    "prefill_dense": family(prefill, mods="dense"),
    "packed": packed,
    "masked": masked,
    "backward": backward,
    "backward_extras": family(backward, mods=True),
    "mla": dense,
    "sparse": sparse,
    "prolog": prolog,
    "block": block,
    "append_kv": random_rows.append_kv,
    "append_mla_kv": random_rows.append_mla_kv,
    "append_packed_rows": random_rows.append_packed_rows,
    "copy_kv": random_rows.copy_kv,
    "gather_kv": random_rows.gather_kv,
    "cache_slots": random_rows.cache_slots,
    "apply_rope": random_rows.apply_rope,
    "merge_states": random_rows.merge_states,
    "quantize": random_rows.quantize,
}
LLAMA, FLASHMLA_584 = {"dims": (128, 128)}, {"packed": "flashmla_584", "dims": (448, 64)}
FAMILIES = QUICK | {
    "decode_tokens": family(decode, tokens=(3, 8)),
    "decode_tokens_extras": family(decode, tokens=(3, 8), mods="computed"),
    "decode_128": family(decode, **LLAMA),
    "decode_128_e4m3": family(decode, kv_dtype=E4M3, **LLAMA),
    "decode_e4m3_extras": family(decode, kv_dtype=E4M3, mods="computed"),
    "decode_int8": family(decode, kv_dtype=INT8),
    "decode_fnuz": family(decode, kv_dtype=E4M3_FNUZ),
    "decode_fp16_e5m2": family(decode, dtype=FP16, kv_dtype=E5M2),
    "decode_fp16_72": family(decode, dtype=FP16, dims=(72, 72)),
    "decode_192_128": family(decode, dims=(192, 128)),
    "decode_512": family(decode, tokens=(1, 4), dims=(512, 512)),
    "decode_mha_block_1": family(decode, tokens=(1, 8), gqa=1, block_size=1),
    "decode_gqa_7_block_53": family(decode, tokens=(2, 4), gqa=7, block_size=53),
    "decode_gqa_24_block_256": family(decode, tokens=(1, 1), gqa=24, block_size=256),
    "decode_unpaged": family(decode, tokens=(1, 4), gqa=2, paged=False),
    "decode_unpaged_extras": family(decode, tokens=(1, 4), gqa=2, paged=False, mods="computed"),
    "prefill_extras": family(prefill, mods="computed"),
    "prefill_128": family(prefill, **LLAMA),
    "prefill_128_dense": family(prefill, mods="dense", **LLAMA),
    "prefill_128_fp16": family(prefill, dtype=FP16, **LLAMA),
    "prefill_128_e4m3": family(prefill, kv_dtype=E4M3, **LLAMA),
    "prefill_e4m3_extras": family(prefill, kv_dtype=E4M3, mods="computed"),
    "prefill_fp16_72": family(prefill, dtype=FP16, dims=(72, 72)),
    "prefill_192_128": family(prefill, dims=(192, 128)),
    "prefill_256": family(prefill, dims=(256, 256)),
    "prefill_24_264": family(prefill, dims=(24, 264)),
    "prefill_512": family(prefill, dims=(512, 512)),
    "prefill_fp8": family(fp8_prefill, **LLAMA),
    "prefill_fp8_256": family(fp8_prefill, dims=(256, 256)),
    "packed_extras": family(packed, mods="computed"),
    "packed_int8": family(packed, gqa=2, kv_dtype=INT8),
    "packed_unpaged": family(packed, gqa=2, paged=False),
    "masked_128": family(masked, **LLAMA),
    "masked_e4m3_extras": family(masked, kv_dtype=E4M3, mods="computed"),
    "masked_dense": family(masked, mods="dense"),
    "masked_512": family(masked, dims=(512, 512)),
    "backward_128": family(backward, **LLAMA),
    "backward_128_fp16_extras": family(backward, dtype=FP16, mods=True, **LLAMA),
    "backward_dropout": family(backward, dropout=True),
    "backward_dropout_extras": family(backward, dropout=True, mods=True),
    "backward_192_128": family(backward, dims=(192, 128)),
    "backward_256": family(backward, dims=(256, 256)),
    "backward_24_264": family(backward, dims=(24, 264)),
    "mla_extras": family(dense, mods="computed"),
    "mla_fp16": family(dense, dtype=FP16),
    "mla_256_32": family(dense, dims=(256, 32)),
    "mla_512_0": family(dense, dims=(512, 0)),
    "mla_e4m3_few_rows": family(dense, rows=(1, 16), kv_dtype=E4M3),
    "mla_e4m3": family(dense, rows=(17, 128), kv_dtype=E4M3),
    "mla_int8_and_bf16": family(dense, kv_dtype=(INT8, BF16)),
    "mla_flashmla_656": family(dense, packed="flashmla_656"),
    "mla_flashmla_584": family(dense, **FLASHMLA_584),
    "sparse_extras": family(sparse, mods="computed"),
    "sparse_e4m3": family(sparse, kv_dtype=E4M3),
    "sparse_flashmla_656": family(sparse, packed="flashmla_656"),
    "sparse_flashmla_584": family(sparse, **FLASHMLA_584),
    "sparse_ascend_656": family(sparse, packed="ascend_656", kv_dtype=INT8),
    "prolog_many": family(prolog, tokens=(17, 300)),
    "prolog_192_32": family(prolog, nope_dim=192, rope_dim=32),
    "prolog_int8_up": family(prolog, mode=1),
    "prolog_int8": family(prolog, mode=2, tokens=(17, 150), nope_dim=128),
    "prolog_mxfp8": family(prolog, mode=3),
    "prolog_mxfp8_many": family(prolog, mode=3, tokens=(17, 150), nope_dim=128),
    "prolog_e4m3": family(prolog, mode=4),
    "block_extras": family(block, mods="computed"),
    "block_offset_uint8": family(block, kv_dtype=UINT8),
    "block_128_e4m3": family(block, head_dim=128, kv_dtype=E4M3),
}


def failure_of(backend, name, seed, **fixed):
    """What went wrong in one case, if anything did, with all that was drawn."""
    draw = Draws(f"{name} {seed}")
    scattered = Scattered(backend, draw)
    try:
        with np.errstate(over="ignore"):
            FAMILIES[name](scattered, draw, **fixed)
        scattered.assert_inputs_unchanged()
    except Exception as error:
        if LACKS_BF16.search(str(error)):
            raise
        return "\n".join([f"{name} fails with --seeds {seed}:{seed + 1}", *draw.notes, traceback.format_exc()])
