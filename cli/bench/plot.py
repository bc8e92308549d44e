"""The picture of `rtc-attn bench --plot`, drawn from reports as `--json` prints them."""

from __future__ import annotations

import io
import os
import stat
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rtc_attn import SetupError
from rtc_attn.core.files import write_atomically
from rtc_attn.errors import listed

OURS = "rtc-attn"
UNITS = {"gb_per_s": "GB/s", "tflop_per_s": "TFLOP/s"}
LIMITS = {"GB/s": "limit: the memory bus's peak", "TFLOP/s": "limit: the tensor cores' dense peak at the highest clock"}
TYPICAL_LIMITS = {"gb_per_s": 3000, "tflop_per_s": 1000}  # only to pick the unit of a row that has both
FORMATS = (".png", ".svg", ".pdf")
GAP = 0.8  # between rows, in bars


class Row(NamedTuple):
    gpu: str
    unit: str
    name: str
    label: str
    rates: dict[str, float]
    limit: float | None = None


def check_can_draw(path: Path) -> None:
    """Raises what `draw` would, and leaves the file as it was."""
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"{path} needs to end in {listed(FORMATS)}")
    _figure_type()
    file = Path(os.path.realpath(path))
    if os.path.lexists(file) and not (file.is_file() and os.access(file, os.W_OK)):
        raise ValueError(f"{path} is not a regular file that may be written")
    try:
        tempfile.TemporaryFile(dir=file.parent).close()
    except OSError as error:
        raise ValueError(f"cannot write to {file.parent}: {error.strerror}") from None


def rows_of(report: dict[str, Any]) -> Iterator[Row]:
    """A row that has two rates gets the one that is nearer its limit."""
    for name, result in report["shapes"].items():
        limits = result.get("limits", {})
        _, key = max((result[key] / (TYPICAL_LIMITS | limits)[key], key) for key in UNITS if key in result)
        times = {OURS: result["us"], **result["peers_us"]}
        rates = {library: result[key] * result["us"] / us for library, us in times.items()}
        label = name if ":" in name else f"{name}: {result['description']}"
        yield Row(report["gpu"], UNITS[key], name, label, rates, limits.get(key))
    for name in ("llama", "training"):
        for case, rates in report.get(name, {}).get("tokens_per_s", {}).items():
            unit = "tokens/s in " + (
                name if name == "training" else "prefill" if case.startswith("prefill") else "decode"
            )
            label = f"{report[name]['description']}: {case}"
            yield Row(report["gpu"], unit, name, label, {OURS: rates["rtc_attn"], "SDPA": rates["sdpa"]})


def draw(rows: Iterable[Row], path: Path) -> None:
    """One panel for each GPU and unit. A later row takes the place of an earlier one with its GPU and label."""
    panels: dict[tuple[str, str], list[Row]] = {}
    for row in {(row.gpu, row.label): row for row in rows}.values():
        panels.setdefault((row.gpu, row.unit), []).append(row)
    heights = [sum(len(row.rates) + GAP for row in panel) for panel in panels.values()]
    figure = _figure_type()(figsize=(10, 0.16 * sum(heights) + 1.2 * len(heights)), layout="constrained")
    grid = figure.subplots(len(heights), squeeze=False, height_ratios=heights)
    for axes, panel in zip(grid, panels.values(), strict=True):
        _draw_panel(axes[0], panel)
    figure.get_layout_engine().set(h_pad=0.12)
    picture, file = io.BytesIO(), path.resolve()
    figure.savefig(picture, format=path.suffix[1:], dpi=120)
    write_atomically(file, picture.getvalue(), stat.S_IMODE(file.stat().st_mode) if file.exists() else None)


def _draw_panel(axes: Any, rows: list[Row]) -> None:
    libraries = list(dict.fromkeys(library for row in rows for library in row.rates))
    legend, centres, top = {}, [], 0.0
    for row in rows:
        for index, (library, rate) in enumerate(row.rates.items()):
            color, alpha = f"C{libraries.index(library)}", 1 if library == OURS else 0.55
            legend[library] = axes.barh(top + index, rate, 0.9, color=color, alpha=alpha)
            axes.bar_label(legend[library], [f"{rate:,.{0 if rate >= 10 else 2}f}"], padding=2, fontsize=7)
        bottom = top + len(row.rates) - 1
        if row.limit:
            reach = (1 + GAP) / 2  # so that equal limits join into one line
            legend[LIMITS[row.unit]] = axes.vlines(row.limit, top - reach, bottom + reach, "black", lw=1)
        centres.append((top + bottom) / 2)
        top = bottom + 1 + GAP
    axes.set_yticks(centres, [row.label for row in rows], fontsize=8)
    axes.set_ylim(top - GAP, -1)
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"{rows[0].unit} on {rows[0].gpu}")
    names = sorted(legend, key=lambda name: name not in libraries)
    handles = [legend[name] for name in names]
    axes.legend(handles, names, loc="lower left", bbox_to_anchor=(0, 1), ncols=3, fontsize=8, frameon=False)


def _figure_type() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise SetupError(f'--plot needs matplotlib ({error}). Install it with: pip install "rtc-attn[plot]"') from error
    return Figure
