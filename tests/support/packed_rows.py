"""FlashMLA's and Ascend's packed MLA rows, written a token at a time. It shares no code with the package."""

import math

import numpy as np

from tests.support.oracle import BF16, E4M3, INT8, rounded

ROW_BYTES = {"flashmla_656": 656, "flashmla_584": 584, "ascend_656": 656}
LATENT_DIMS = {"flashmla_656": 512, "flashmla_584": 448, "ascend_656": 512}
F32 = np.float32


def _group(x, kv_format, dtype, clip_ratio):
    """The stored values and the scale of one group."""
    top = np.abs(x[np.isfinite(x)]).max(initial=0)
    if kv_format != "ascend_656":
        scale = F32(2.0 ** math.ceil(math.log2(max(top / F32(448), 1e-4))))
    elif dtype == INT8:
        limit = max(top, F32(1e-8)) * F32(clip_ratio)
        return rounded(np.clip(x, -limit, limit) / (limit / F32(127)), INT8), limit / F32(127)
    else:
        scale = top / F32(448) if top else F32(1)
    return rounded(x / scale, E4M3), scale


def store(cache, slot, head, token, kv_format, clip_ratio=1.0):
    """Write one token to `cache` [pages, P, Hk, row bytes], and return the key that a reader gets back."""
    latent, rope = token[:-64].astype(F32), token[-64:].astype(BF16)
    groups = latent.reshape(-1, 64 if kv_format == "flashmla_584" else 128)
    values, scales = map(np.array, zip(*(_group(x, kv_format, cache.dtype, clip_ratio) for x in groups), strict=True))

    def joined(*fields):
        return np.frombuffer(b"".join(field.tobytes() for field in fields), np.uint8)

    block_size = cache.shape[1]
    page, offset = cache.view(np.uint8)[slot // block_size], slot % block_size
    if kv_format == "flashmla_584":
        page.flat[576 * offset + np.arange(576)] = joined(values, rope)
        page.flat[576 * block_size + 8 * offset + np.arange(7)] = np.log2(scales) + 127
    else:
        page[offset, head] = (
            joined(values, scales, rope) if kv_format == "flashmla_656" else joined(values, rope, scales)
        )
    return np.concatenate([(values.astype(F32) * scales[:, None]).astype(BF16).ravel(), rope])
