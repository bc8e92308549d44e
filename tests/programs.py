"""What a call would launch and allocate, from the shapes of its arrays alone."""

import importlib

from rtc_attn.dtypes import Dtype
from rtc_attn.launch.program import Chip, Program
from rtc_attn.launch.targets import TARGETS
from rtc_attn.ops.arguments import Arguments
from rtc_attn.views import Address, View


def operation_of(name):
    return importlib.import_module(f"rtc_attn.ops.{name}")._OPERATION


def program_of(target, name, options, **shapes):
    """On a chip of 132 processors. Arrays of three or more axes are bf16, and the others int32."""
    chip, operation = Chip(TARGETS[target], 132), operation_of(name)
    dtypes = {array: Dtype.bf16 if len(shape) > 2 else Dtype.int32 for array, shape in shapes.items()}
    given = {array: View.dense(array, dtypes[array], shape, Address(array)) for array, shape in shapes.items()}
    program = Program(chip)
    operation.launch(program, operation.check(Arguments(given, chip), **options))
    return program
