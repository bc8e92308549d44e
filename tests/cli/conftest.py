import sys
from types import SimpleNamespace

import numpy as np
import pytest

from cli import bench
from rtc_attn.core.targets import TARGETS, Chip

ATTRIBUTES = {
    "MultiProcessorCount": 132,
    "ClockRate": 1980000,
    "MemoryClockRate": 2619000,
    "GlobalMemoryBusWidth": 5120,
}
GENERATION = {"description": "Llama", "tokens_per_s": {"decode, left-padded": {"rtc_attn": 900.0, "sdpa": 600.0}}}


@pytest.fixture
def h100(monkeypatch):
    """For `rtc-attn bench`: NumPy as an H100 whose calls all take 10 us. Only the libraries in `peers` are found."""
    gpu = SimpleNamespace(name="H100", chip=Chip(TARGETS["sm_90a"], 132), peers=set())
    device = SimpleNamespace(attributes=ATTRIBUTES, mem_info=(79 << 30, 80 << 30))
    cupy = SimpleNamespace(
        asarray=np.asarray,
        cuda=SimpleNamespace(Device=lambda: device),
        get_default_memory_pool=lambda: SimpleNamespace(free_all_blocks=lambda: None),
    )
    stand_ins = {
        "import_cupy": lambda: cupy,
        "current_gpu": lambda: gpu,
        "compiler_for": lambda target: SimpleNamespace(version="NVRTC"),
        "CYCLED_BYTES": 1,
        "DISTINCT_TOKENS": 131,
        "repeated": lambda pool, count: pool[np.arange(count) % len(pool)],
        "to_host": lambda out: out.astype(np.float32) if isinstance(out, np.ndarray) else out.float().numpy(),
        "microseconds": lambda calls: 8.0,
        "microseconds_in_a_model": lambda calls: 10.0,
        "microseconds_interleaved": lambda candidates, timer: {name: timer(x) for name, x in candidates.items()},
        "measure_generation": lambda: GENERATION,
        "find_spec": lambda name: True,
        "is_installed": lambda name: name in gpu.peers,
    }
    modules = [module for name, module in sys.modules.items() if name.startswith(bench.__name__)]
    for module in modules:
        for name in stand_ins.keys() & vars(module).keys():
            monkeypatch.setattr(module, name, stand_ins[name])
    yield gpu
    for value in (value for module in modules for value in vars(module).values()):
        if hasattr(value, "cache_clear"):  # it may hold data that was made with the stand-ins
            value.cache_clear()
