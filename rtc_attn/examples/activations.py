"""Activations of layer 15 of HuggingFaceTB/SmolLM2-135M-Instruct (Apache-2.0), reading the Apache licence.

`k` and `v` are those of 1,000 tokens and `q` those of the last 64, after RoPE, stored as bf16 bits. `out` is PyTorch's
fp32 causal attention for those 64, stored as fp16.
"""

from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import DTypeLike


def load_activations(dtype: DTypeLike = bfloat16) -> dict[str, Any]:
    with np.load(Path(__file__).with_name("smollm2-layer15.npz")) as data:
        return {"out": data["out"]} | {name: data[name].view(bfloat16).astype(dtype) for name in "qkv"}
