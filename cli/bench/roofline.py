"""What the current GPU can do at most, from what its driver reports."""

from __future__ import annotations

from rtc_attn.core.targets import Vendor
from rtc_attn.runtime.gpu import current_gpu, import_cupy

# Dense FLOP per clock and SM, on 16-bit and on FP8 operands with fp32 accumulators. Other chips vary by product.
TENSOR_FLOP = {"sm_80": (2048, 2048), "sm_90": (4096, 8192), "sm_100": (8192, 16384)}


def free_bytes() -> int:
    return int(import_cupy().cuda.Device().mem_info[0])


def peak_rates(is_fp8: bool) -> dict[str, float]:
    """Those that are known of the memory bus and the tensor cores, each at its highest clock."""
    target, attributes = current_gpu().chip.target, import_cupy().cuda.Device().attributes
    if target.vendor is Vendor.amd:  # how many transfers its memory makes per clock is not reported
        return {}
    flop_16_bit, flop_fp8 = TENSOR_FLOP.get(target.arch.removesuffix("a"), (0, 0))
    flop = (flop_fp8 if is_fp8 else flop_16_bit) * attributes["MultiProcessorCount"]
    bus_bytes = 2 * attributes.get("GlobalMemoryBusWidth", 0) / 8  # on both edges of a clock
    rates = {  # the clocks are in kHz
        "gb_per_s": bus_bytes * attributes.get("MemoryClockRate", 0) / 1e6,
        "tflop_per_s": flop * attributes.get("ClockRate", 0) / 1e9,
    }
    return {key: rate for key, rate in rates.items() if rate}
