"""From a spec to a binary on disk."""

import contextlib
import hashlib
import json
import logging
import threading
import time
from collections.abc import Sequence
from typing import Any

from rtc_attn.core.env import is_switched_on
from rtc_attn.errors import CompileError, SetupError
from rtc_attn.jit import cache
from rtc_attn.jit.compilers import compiler_for
from rtc_attn.jit.record import record
from rtc_attn.jit.sources import Source, source_of
from rtc_attn.jit.spec import Spec

logger = logging.getLogger("rtc_attn")


def _entry_name(spec: Spec, source: Source) -> str:
    compiler = compiler_for(spec.target)
    inputs = json.dumps([vars(source), compiler.options(spec.target), compiler.version])
    return cache.name_of(spec.kernel, hashlib.sha256(cache.MAGIC + inputs.encode()).hexdigest())


def cached(spec: Spec) -> cache.Entry | None:
    return cache.find(_entry_name(spec, source_of(spec)))


def compile_spec(spec: Spec) -> tuple[str, bytes, dict[str, Any]]:
    """The name, code and description that `cache.write` takes."""
    source, compiler, began = source_of(spec), compiler_for(spec.target), time.perf_counter()
    binary = compiler.compile(source, spec.target)
    logger.info("Compiled %s for %s in %.1f s", spec.label, spec.target.name, time.perf_counter() - began)
    about = {"label": spec.label, "target": spec.target.name, "compiler": compiler.version, "log": binary.log}
    return _entry_name(spec, source), binary.code, about


def build(spec: Spec) -> cache.Entry:
    """Compile a spec and store it, in a temporary file if the cache cannot take it."""
    compiled = compile_spec(spec)
    try:
        return cache.write(*compiled)
    except SetupError as error:
        logger.warning("%s Using a temporary file for now.", error)
        return cache.write_temporary(*compiled)


def obtain(spec: Spec) -> cache.Entry:
    """The entry that a call needs, from the cache if it is there."""
    return _look_up(spec) or build(spec)


def obtain_all(specs: Sequence[Spec]) -> list[cache.Entry]:
    """The same for several, of which the missing ones are compiled side by side."""
    entries = {spec: _look_up(spec) for spec in specs}
    missing = [spec for spec, entry in entries.items() if entry is None]

    def attempt(spec: Spec) -> None:
        with contextlib.suppress(Exception):  # the caller's thread tries again, and raises
            entries[spec] = build(spec)

    # Not a ThreadPoolExecutor, which refuses work once the main thread has ended.
    helpers = [threading.Thread(target=attempt, args=[spec]) for spec in missing[1:]]
    try:
        with contextlib.suppress(RuntimeError):  # no thread can be started
            for helper in helpers:
                helper.start()
        if missing:
            entries[missing[0]] = build(missing[0])
    finally:
        for helper in filter(threading.Thread.is_alive, helpers):
            helper.join()
    return [entries[spec] or build(spec) for spec in specs]


def _look_up(spec: Spec) -> cache.Entry | None:
    record(spec)
    entry = cached(spec)
    if entry is None and is_switched_on("RTC_ATTN_NO_COMPILE"):
        try:
            folder = cache.directory()
        except SetupError as error:
            raise CompileError(f"{spec.label} is not cached, and RTC_ATTN_NO_COMPILE is set. {error}") from None
        raise CompileError(
            f"{spec.label} is not in the cache {folder} for {compiler_for(spec.target).version}, and "
            f"RTC_ATTN_NO_COMPILE is set. Run:\n    {warm_command(spec)}"
        )
    return entry


def warm_command(spec: Spec) -> str:
    """The command line that builds a spec ahead of time."""
    options = spec.shape.warm_options() if spec.shape else ""
    if options is None:
        return f"rtc-attn compile --arch {spec.target.name} --from FILE    # after a run with RTC_ATTN_RECORD=FILE"
    return f"rtc-attn compile --warm --arch {spec.target.name} {options}".rstrip()
