"""`rtc-attn compile`"""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click

from rtc_attn import SetupError
from rtc_attn.catalog import helper_specs, read_record
from rtc_attn.core.dtypes import FLOAT16S, QUANTIZED_PAGES, Dtype, find_dtype
from rtc_attn.core.limits import MAX_LENGTH
from rtc_attn.core.targets import Target, find_target
from rtc_attn.errors import listed
from rtc_attn.jit import build, cache
from rtc_attn.jit.spec import Shape, Spec
from rtc_attn.ops.attention.decode import DecodeShape
from rtc_attn.ops.mla.config import packed_shapes
from rtc_attn.ops.mla_prolog.project import WEIGHT_FORMATS, ProjectionShape
from rtc_attn.ops.select_keys.config import IndexerShape
from rtc_attn.ops.sparse_attention.launch import SparseShape
from rtc_attn.runtime.gpu import current_gpu

from ..errors import BadFile, stop_on_signals
from ..workers import run_in_workers
from .model_config import read_model
from .shapes import (
    PROLOG_HEADS,
    UNPAGED,
    MlaRow,
    dtype_pairs,
    head_shapes,
    indexer_shapes,
    mla_shapes,
    model_shapes,
    prolog_shapes,
    training_shapes,
)

Choice = TypeVar("Choice")
Command = TypeVar("Command", bound=Callable[..., Any])


def _list_option(flag: str, parse: Callable[[str], Any], description: str) -> Callable[[Command], Command]:
    """An option that takes values separated by commas, and may be repeated."""

    def split(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> list[Any]:
        try:
            return [parse(item.strip()) for text in texts for item in text.split(",")]
        except (ValueError, SetupError) as error:
            raise click.BadParameter(str(error)) from None

    return click.option(flag, multiple=True, callback=split, metavar="LIST", help=description)


def _by_dtype(choices: dict[str, Choice], text: str) -> Choice:
    """The choice that `text` names, under any of a dtype's names."""
    name = str(find_dtype(text) or text)
    if name not in choices:
        raise ValueError(f"{text!r} is not one of {listed(choices)}")
    return choices[name]


_dtype = partial(_by_dtype, {str(dtype): dtype for dtype in (*FLOAT16S, *QUANTIZED_PAGES)})
_weight_format = partial(_by_dtype, WEIGHT_FORMATS)


def _size(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= MAX_LENGTH:
        raise ValueError(f"{text!r} is not an integer from 1 to {MAX_LENGTH}")
    return int(text)


def _block_size(text: str) -> int:
    return UNPAGED if text == "none" else _size(text)


def _head_dims(text: str) -> tuple[int, int]:
    head_dim, slash, v_dim = text.partition("/")
    return _size(head_dim), _size(v_dim if slash else head_dim)


def _mla_row(text: str) -> MlaRow:
    formats = packed_shapes(Dtype.bf16)
    if text in formats:
        return text
    latent, _, rope = text.partition("+")
    if not (latent.isdecimal() and rope.isdecimal()):
        raise ValueError(f"{text!r} is neither latent+rope widths, such as 512+64, nor one of {listed(formats)}")
    return int(latent), int(rope)


def _indexer(text: str) -> tuple[int, int]:
    heads, times, head_dim = text.partition("x")
    if not times:
        raise ValueError(f"{text!r} is not a number of heads and their size, such as 64x128")
    return _size(heads), _size(head_dim)


def _prolog_head(text: str) -> tuple[int, int]:
    if text not in PROLOG_HEADS:
        raise ValueError(f"{text!r} is not one of the nope+rope head sizes {listed(PROLOG_HEADS)}")
    return PROLOG_HEADS[text]


def _this_gpu() -> Target:
    try:
        return current_gpu().chip.target
    except SetupError as error:
        raise click.ClickException(f"{error}\nName the target with --arch, such as --arch sm_90a.") from error


def _named_target(name: str) -> Target:
    """A chip that the table lacks is known only on its own machine."""
    try:
        return find_target(name)
    except SetupError:
        with contextlib.suppress(SetupError):
            if (target := current_gpu().chip.target).name == name:
                return target
        raise


def _recorded(record: Path, targets: list[Target]) -> list[tuple[Target, Shape | None]]:
    try:
        return [(target, shape) for name, shape in read_record(record) for target in targets or [_named_target(name)]]
    except SetupError as error:
        raise ValueError(f"{record}: {error}") from None


def _build_all(specs: list[Spec], jobs: int | None) -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Processes, because NVRTC holds a lock for part of each compile.
    # Only this one writes to the cache, so a worker can be killed at any moment.
    with (
        run_in_workers(build.compile_spec, [(spec,) for spec in specs], jobs or cores) as results,
        click.progressbar(results, len(specs), "Compiling", show_pos=True) as progress,
    ):
        for compiled in progress:
            cache.write(*compiled)


@click.command("compile")
@click.option("--warm", is_flag=True, help="Build every combination of the lists; one left out has common values.")
@click.option(
    "--config",
    type=click.Path(exists=True, path_type=Path),
    help="Build for one Hugging Face model, whose config.json, or its folder, gives the heads and the dtype.",
)
@click.option("--tp", type=click.IntRange(1), help="Tensor-parallel ranks that share the model's heads.  [default: 1]")
@_list_option("--arch", _named_target, "Such as sm_90a or gfx942; no GPU is needed.  [default: this machine's GPU]")
@_list_option("--dtype", _dtype, "Cache types: fp16, bf16, fp8_e4m3, int8, nvfp4, ...  [default: fp16,bf16]")
@_list_option("--head-dim", _head_dims, "Head sizes; 192/128 gives V its own.  [default: 64,128]")
@_list_option("--block-size", _block_size, "Tokens a page, or none. Unpaged keys are always covered.  [default: 16]")
@_list_option("--gqa-ratio", _size, "Query heads a KV head.  [default: 1,4,8]")
@click.option("--backward", is_flag=True, help="Also build the backward pass, for the 16-bit types.")
@click.option("--dropout", is_flag=True, help="Also build the backward pass, and both passes with dropout.")
@click.option("--sparse", is_flag=True, help="Also build sparse_attention.")
@_list_option("--indexer", _indexer, "Build select_keys for these heads x head size, such as 64x128.")
@click.option("--mla", is_flag=True, help="Build MLA's kernels, and the others only if --head-dim is given.")
@_list_option("--mla-row", _mla_row, "Latent+rope widths, or a packed format such as flashmla_656.  [default: 512+64]")
@_list_option("--rope-dtype", _dtype, "Types of an MLA cache's rope part.  [default: that of the latent part]")
@_list_option("--prolog", _prolog_head, "Build mla_prolog for these nope+rope head sizes, such as 128+64.")
@_list_option("--weight-dtype", _weight_format, "Types of its weights: bf16, int8, fp8_e4m3, mxfp8.  [default: bf16]")
@click.option(
    "--from",
    "record",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Build what a run with RTC_ATTN_RECORD=FILE used.",
)
@click.option("--jobs", "-j", type=click.IntRange(1), help="Compiles at a time.  [default: one a core]")
@stop_on_signals()
def compile_command(
    warm: bool,
    config: Path | None,
    tp: int | None,
    arch: list[Target],
    dtype: list[Dtype],
    head_dim: list[tuple[int, int]],
    block_size: list[int],
    gqa_ratio: list[int],
    backward: bool,
    dropout: bool,
    sparse: bool,
    indexer: list[tuple[int, int]],
    mla: bool,
    mla_row: list[MlaRow],
    rope_dtype: list[Dtype],
    prolog: list[tuple[int, int]],
    weight_dtype: list[ProjectionShape],
    record: Path | None,
    jobs: int | None,
) -> None:
    """Build kernels ahead of time, so that serving compiles nothing."""
    lists, backward = (dtype, head_dim, block_size, gqa_ratio), backward or dropout
    if tp and not config:
        raise click.UsageError("--tp shares the heads of a model, so it needs --config.")
    if config and (head_dim or gqa_ratio or mla or prolog or indexer):
        raise click.UsageError(
            "--config gives the heads; leave out --head-dim, --gqa-ratio, --mla, --prolog and --indexer."
        )
    mla = mla or bool(mla_row or rope_dtype)
    has_prolog = bool(prolog or weight_dtype)
    if not (warm or config or record or backward or sparse or indexer or mla or has_prolog or any(lists)):
        raise click.UsageError("Say what to build: --warm, --config FILE or --from FILE.")
    if mla and not (head_dim or config) and (block_size or gqa_ratio):
        raise click.UsageError(
            "MLA's kernels serve every block size and number of heads. "
            "Leave out --block-size and --gqa-ratio, or add --head-dim to build the other kernels too."
        )
    if sparse and mla and not head_dim:
        raise click.UsageError("--mla builds sparse MLA anyway. Leave out --sparse, or add --head-dim for its heads.")
    try:
        wanted = _recorded(record, arch) if record else []
        model = read_model(config, tp or 1) if config else None
    except ValueError as error:
        raise BadFile(str(error)) from None
    try:
        if model:
            shapes = model_shapes(model, dtype, block_size, rope_dtype, mla_row, weight_dtype)
            wanted += itertools.product(arch or [_this_gpu()], shapes)
            click.echo(f"{config}: {model.dtype or 'no 16-bit dtype'}; {'; '.join(map(str, model.layers))}")
        elif mla or has_prolog or indexer or any(lists) or not record:
            shapes = [*mla_shapes(dtype_pairs(dtype), rope_dtype, mla_row)] if mla else []
            shapes += prolog_shapes(prolog, weight_dtype) if has_prolog else []
            shapes += indexer_shapes(dtype_pairs(dtype), indexer, "--indexer")
            asks_for_heads = block_size or gqa_ratio or sparse or (not indexer and (dtype or not has_prolog))
            shapes += head_shapes(*lists) if head_dim or (not mla and asks_for_heads) else []
            wanted += itertools.product(arch or [_this_gpu()], shapes)
    except ValueError as error:
        raise click.UsageError(str(error)) from None

    if sparse or (model and model.lists_keys):
        wanted += [(target, SparseShape.of(shape)) for target, shape in wanted if isinstance(shape, DecodeShape)]
    if backward:
        training = [(target, shape) for target, forward in wanted for shape in training_shapes(forward, dropout)]
        if not training:
            raise click.UsageError("Only attention over 16-bit keys has a backward pass, and none was asked for.")
        wanted += training
    folder, began = cache.directory(), time.perf_counter()
    specs = [spec for target, shape in wanted if shape for spec in shape.specs(target)]
    served = {spec.target for spec in specs if not (model and isinstance(spec.shape, IndexerShape))}
    unserved = {target for target, shape in wanted if shape} - served
    for target in (target for target in unserved if not target.multiplies_bf16):
        advice = "" if record or has_prolog else " Add fp16 to --dtype."
        raise click.UsageError(f"All of these kernels multiply bf16, which {target.name} cannot.{advice}")
    specs = list(dict.fromkeys(specs + [spec for target, _ in wanted for spec in helper_specs(target)]))
    missing = [spec for spec in specs if build.cached(spec) is None]
    if missing:
        _build_all(missing, jobs)
    targets = ", ".join(dict.fromkeys(target.name for target, _ in wanted))
    click.echo(
        f"{len(specs)} kernels for {targets} are in {folder}: "
        f"{len(missing)} built in {time.perf_counter() - began:.1f} s, {len(specs) - len(missing)} already there."
    )
