"""From a spec to a binary on disk."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import time
from dataclasses import asdict
from pathlib import Path

from rtc_attn.dtypes import HALVES, Dtype
from rtc_attn.errors import CompileError
from rtc_attn.launch.mla_specs import MlaShape
from rtc_attn.launch.projection_specs import ProjectionShape
from rtc_attn.launch.specs import HeadShape, HelperSpec, Spec, packed_format, variant_in
from rtc_attn.runtime import cache
from rtc_attn.runtime.compilers import compiler_for
from rtc_attn.runtime.record import record
from rtc_attn.runtime.sources import Source, source_of

logger = logging.getLogger("rtc_attn")


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no", "off")


def _entry_path(spec: Spec, source: Source) -> Path:
    compiler = compiler_for(spec.target)
    inputs = json.dumps([asdict(source), compiler.options(spec.target), compiler.version])
    return cache.path_of(spec.kernel, hashlib.sha256(cache.MAGIC + inputs.encode()).hexdigest())


def cached(spec: Spec) -> cache.Entry | None:
    return cache.read(_entry_path(spec, source_of(spec)))


def build(spec: Spec) -> cache.Entry:
    """Compile a spec and store it."""
    source, compiler, began = source_of(spec), compiler_for(spec.target), time.perf_counter()
    binary = compiler.compile(source, spec.target)
    logger.info("Compiled %s for %s in %.1f s", spec.label, spec.target.name, time.perf_counter() - began)
    about = {"label": spec.label, "target": spec.target.name, "compiler": compiler.version, "log": binary.log}
    return cache.write(_entry_path(spec, source), binary.code, about)


def obtain(spec: Spec) -> cache.Entry:
    """The entry that a call needs, from the cache if it is there."""
    record(spec)
    entry = cached(spec)
    if entry is None and is_switched_on("RTC_ATTN_NO_COMPILE"):
        raise CompileError(
            f"{spec.label} is not in the cache {cache.directory()} for {compiler_for(spec.target).version}, and "
            f"RTC_ATTN_NO_COMPILE is set. Run:\n    {warm_command(spec)}"
        )
    return entry or build(spec)


def warm_command(spec: Spec) -> str:
    command = f"rtc-attn compile --warm --arch {spec.target.name}"
    if isinstance(spec, HelperSpec):
        return command
    if variant_in(spec):
        return f"rtc-attn compile --arch {spec.target.name} --from FILE    # after a run with RTC_ATTN_RECORD=FILE"
    s = spec.shape
    if isinstance(s, ProjectionShape):
        weights = "mxfp8" if s.has_exponents else s.dtype
        if not s.nope_dim:
            return f"{command} --weight-dtype {weights}"
        down = "bf16," * (s.dtype is not Dtype.bf16)  # an 8-bit up projection may follow a 16-bit down one
        return f"{command} --prolog {s.nope_dim}+{s.rope_dim} --weight-dtype {down}{weights}"
    q_dtype = s.dtype if s.dtype in HALVES else Dtype.bf16  # which brings the kernels of an 8-bit q along
    dtypes = q_dtype if q_dtype == s.kv_dtype else f"{q_dtype},{s.kv_dtype}"
    if isinstance(s, MlaShape):
        if s.group_scales:
            return f"{command} --mla --dtype {q_dtype} --mla-row {packed_format(s)}"
        rope = f" --rope-dtype {s.rope_dtype}" * (s.rope_dtype is not s.kv_dtype)
        return f"{command} --mla --dtype {dtypes}{rope} --mla-row {s.latent_dim}+{s.rope_dim}"
    head_dim = s.head_dim if s.head_dim == s.v_dim else f"{s.head_dim}/{s.v_dim}"
    decode = f" --block-size {s.block_size or 'none'} --gqa-ratio {s.gqa_ratio}" if isinstance(s, HeadShape) else ""
    return f"{command} --dtype {dtypes} --head-dim {head_dim}{decode}"
