"""Worker processes that never outlive the command.

Each worker leads a process group, so Ctrl-C reaches only the command, and one signal ends a worker together with
its children, such as hipRTC's. A worker whose command was killed sends that signal itself. ProcessPoolExecutor does
neither, and cannot stop a call that has begun.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, TypeVar

import click

Result = TypeVar("Result")
Arguments = tuple[Any, ...]


@contextlib.contextmanager
def run_in_workers(
    function: Callable[..., Result], calls: Sequence[Arguments], jobs: int
) -> Iterator[Iterator[Result]]:
    """The results of the calls, as they finish. Leaving the block kills the workers."""
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="rtc-attn-", ignore_cleanup_errors=True))
        workers = dict(stack.enter_context(_worker(scratch)) for _ in calls[:jobs])
        yield _results(function, list(reversed(calls)), workers)


@contextlib.contextmanager
def _worker(scratch: str) -> Iterator[tuple[Connection, subprocess.Popen[bytes]]]:
    ours, theirs = Pipe()
    code = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve({theirs.fileno()})"
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-c", code, *sys.path],
            stdin=subprocess.PIPE,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
            env=os.environ | {"TMPDIR": scratch},  # a compiler that is killed leaves files there
        )
    with ours, process:
        try:
            yield ours, process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _results(
    function: Callable[..., Result], waiting: list[Arguments], workers: dict[Connection, subprocess.Popen[bytes]]
) -> Iterator[Result]:
    def give_work(connection: Connection) -> None:
        if not waiting:
            del workers[connection]
            return
        with contextlib.suppress(ConnectionError):  # its death is reported when we wait for the answer
            connection.send((function, waiting.pop()))

    for connection in list(workers):
        give_work(connection)
    while workers:
        ready = wait(workers)
        connection = next(connection for connection in workers if connection in ready)
        try:
            result = connection.recv()
        except (EOFError, OSError):
            raise click.ClickException(_cause_of_death(workers[connection].wait())) from None
        if isinstance(result, Exception):
            raise result
        give_work(connection)
        yield result


def _cause_of_death(status: int) -> str:
    if status == -signal.SIGKILL:
        return "A worker process was killed, most likely for lack of memory. Free some, or run fewer jobs at a time."
    return f"A worker process died: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}."


def serve(descriptor: int) -> None:
    """A worker's main function."""
    threading.Thread(target=_die_with_command, daemon=True).start()
    connection = Connection(descriptor)
    with contextlib.suppress(EOFError, OSError):  # the command has gone
        while True:
            function, arguments = connection.recv()
            try:
                result = function(*arguments)
            except Exception as error:
                result = error
            connection.send(result)


def _die_with_command() -> None:
    os.read(0, 1)  # nothing is written to stdin, and it closes when the command ends
    os.killpg(0, signal.SIGKILL)
