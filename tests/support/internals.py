"""The package's private names that tests need. The others are in fixtures, each in one, and never in a test."""

from collections import OrderedDict
from dataclasses import replace

from rtc_attn.core.symbolic import trace_of
from rtc_attn.ops import plan_decode as planning
from rtc_attn.runtime.arrays import CPU
from rtc_attn.runtime.inputs import home_of, split_sizes, with_sizes
from rtc_attn.runtime.operation import Operation
from tests.support.programs import operation_of

# Code for a new process.
HIDE_COMPILERS = "import rtc_attn.jit.toolkits as toolkits; toolkits._search_path = lambda *_: []"


def boundaries_of(plan):
    """[partitions + 1, 2]: the sequence and the KV tile at which each partition of a DecodePlan begins."""
    return plan._boundaries


def arrays_beside(mask, q):
    """A ColumnMask's arrays by name, as a call with this q would get them."""
    return mask._arrays_beside(q)


def ranges_on_host(mask):
    return mask._on_host()


def key_storage(cache, name, layer):
    """A sequence's pages in an 8-bit PagedKVCache, and the layer's keys, their scales and their offsets."""
    arrays = cache._layers[layer]
    return list(cache._pages.of(name).pages), *(arrays[part] for part in ("k_cache", "k_scale", "k_offsets"))


def forget_prepared_calls(monkeypatch, name):
    for table in ("_prepared", "_replays"):
        monkeypatch.setitem(vars(operation_of(name)), table, OrderedDict())


def trace_every_call(monkeypatch):
    """As if an earlier call had differed from it in every size that may change."""

    def resize(operation, signature, options, is_in_place, token):
        def prepare(sizes):
            return operation._prepare(with_sizes(signature, operation.grows, sizes), options, is_in_place)

        sizes, _ = split_sizes(signature, operation.grows)
        is_traced = operation.resizes and home_of(signature)[1] != CPU
        return trace_of(prepare, sizes, range(len(sizes)))(*sizes) if is_traced else prepare(sizes)

    call = Operation.__call__
    monkeypatch.setattr(Operation, "__call__", lambda operation, *arguments: call(replace(operation), *arguments))
    monkeypatch.setattr(Operation, "_resize", resize)


def plan_on_the_cpu_for(monkeypatch, chip):
    """The copy of the operation has prepared no call for the usual chip."""
    monkeypatch.setattr(planning, "_CPU_PLANS_FOR", chip)
    monkeypatch.setattr(planning, "PLAN_DECODE", replace(planning.PLAN_DECODE))


def forget_loaded_kernels(monkeypatch, gpu):
    monkeypatch.setattr(gpu, "_kernels", {})
