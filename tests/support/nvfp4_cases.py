"""Inputs with NVFP4 caches, whose layout is spelled out here."""

import numpy as np

from tests.support import decode_cases, sparse_cases
from tests.support.decode_cases import Case
from tests.support.oracle import E2M1, E4M3, FP16, UINT8
from tests.support.prefill_cases import long, ragged

NVFP4 = {"kv_format": "nvfp4"}
CASES = [
    Case("decode", dims=(128, 128)),
    Case("the largest scales", dims=(128, 128), layout="HND", v_magnitude=2.0**9),
    Case("subnormal scales", dims=(128, 128), v_magnitude=2.0**-6, padding=(5, 0, 3, 100, 16, 31)),
    long("prefill", dims=(128, 128), heads=(8, 2), options={"window": (200, 0)}),
    long("prefill from HND", dims=(128, 128), heads=(8, 2), layout="HND", block_size=24),
    ragged("prompts and decodes, scaled per token", dims=(192, 64), dtype=FP16, kv_scales="token"),
]
SPARSE_CASE = sparse_cases.Case("sparse", index_block=4)


def pages_of(codes, scales):
    """Both are [pages, A, B, ...] in the order of the cache's memory."""
    pairs = codes[..., ::2] | codes[..., 1::2] << 4
    flat = np.hstack([part.reshape(len(codes), -1) for part in (pairs, scales.view(UINT8))])
    return flat.reshape(*codes.shape[:3], -1)


def real_of(codes, scales):
    return E2M1[codes] * scales.astype(float).repeat(16, axis=-1)


class Nvfp4Caches:
    """Random codes, under scales that are NaN in every slot that must not be read."""

    def _make_cache(self, name):
        case, rng = self.case, self.rng
        shape = (self.pages, case.block_size, case.heads[1], case.dims[name == "v"])
        codes, scales = rng.integers(16, size=shape, dtype=UINT8), np.full((*shape[:3], shape[3] // 16), np.nan, E4M3)
        outer = np.full((*shape[:3], 1), np.nan, np.float32) if case.kv_scales == "token" else 1 / case.v_magnitude
        self.keywords |= NVFP4 | {f"{name}_scale": outer}
        self.real[name] = []
        for b, length in enumerate(case.lengths):
            keys = self._used_keys(b)
            entries, offsets = np.divmod(keys + self.padding[b], case.block_size)
            place, real = (self.table[b, entries], offsets), np.zeros((length, *shape[2:]))
            scales[place] = rng.uniform(0.1, 0.5, scales[place].shape) * case.v_magnitude
            if case.kv_scales == "token":
                outer[place] = rng.uniform(0.5, 2, outer[place].shape)
            real[keys] = real_of(codes[place], scales[place]) * (outer[place] if case.kv_scales else outer)
            self.real[name].append(real)
        return pages_of(*(x.swapaxes(1, 2) if case.layout == "HND" else x for x in (codes, scales)))


class Inputs(Nvfp4Caches, decode_cases.Inputs):
    pass


class SparseInputs(Nvfp4Caches, sparse_cases.AttentionInputs):
    pass
