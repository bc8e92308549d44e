"""What a call would launch and allocate, from the shapes of its arrays alone."""

import numpy as np

import rtc_attn
from rtc_attn.core.arguments import Arguments
from rtc_attn.core.dtypes import Dtype
from rtc_attn.core.targets import TARGETS, Chip
from rtc_attn.core.views import Address, View
from rtc_attn.jit.program import Program
from rtc_attn.ops.attention.decode import DecodeShape
from rtc_attn.ops.attention.variant.api import add_variant
from rtc_attn.runtime.operation import OPERATIONS


def operation_of(name):
    getattr(rtc_attn, name)  # which imports its module
    return OPERATIONS[name]


def program_of(target, name, options, **shapes):
    """On a chip of 132 SMs. Arrays of three or more axes are bf16, and the others int32."""
    chip, operation = Chip(TARGETS[target], 132), operation_of(name)
    dtypes = {array: Dtype.bf16 if len(shape) > 2 else Dtype.int32 for array, shape in shapes.items()}
    given = {array: View.dense(array, dtypes[array], shape, Address(array)) for array, shape in shapes.items()}
    program = Program(chip)
    operation.launch(program, operation.check(Arguments(given, chip), **options))
    return program


def code_of(variant):
    """What a call makes part of its kernels' specs."""
    add_variant(variant, {"q": np.zeros(1)}, options := {})
    return options["variant"][0]


def specs_of(variant, target):
    """Of the decode and prefill kernels for heads of 128."""
    return DecodeShape(Dtype.bf16, Dtype.bf16, 128, 128, 16, 4, code_of(variant)).specs(TARGETS[target])
