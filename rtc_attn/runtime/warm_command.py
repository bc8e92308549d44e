"""The command line that builds a spec ahead of time, for the error that says it is missing."""

from __future__ import annotations

from rtc_attn.core.dtypes import HALVES, Dtype
from rtc_attn.jit.spec import HeadShape, HelperSpec, Spec, packed_format, variant_in
from rtc_attn.ops.mla.config import MlaShape
from rtc_attn.ops.mla_prolog.project_config import ProjectionShape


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
