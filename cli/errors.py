"""How a command ends early, with one line on stderr."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator

import click


class BadFile(click.ClickException):
    """It has a usage error's exit status, but the usage would not help."""

    exit_code = 2


class Stopped(KeyboardInterrupt):
    """By a signal, whose number is the argument."""


@contextlib.contextmanager
def stop_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind the stack as Ctrl-C does. A second signal cannot then cut the cleanup short."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    handlers = {number: old for number, old in handlers.items() if old is not signal.SIG_IGN}  # as under nohup

    def stop(number: int, frame: object) -> None:
        while handlers:
            signal.signal(handlers.popitem()[0], lambda *_: None)
        raise Stopped(number)

    for number in handlers:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number, old in handlers.items():
            signal.signal(number, old)
