"""The `rtc-attn` command."""

from __future__ import annotations

import io
import pkgutil
import signal
import sys
from typing import Any

import click

from rtc_attn import CompileError, SetupError, __version__

from .errors import Stopped

# Imported on first use, so that Ctrl-C during their slow imports also ends with one line.
_COMMANDS = {
    "bench": "bench:bench",
    "cache": "cache:cache",
    "check": "check:check",
    "compile": "compile:compile_command",
    "demo": "demo:demo",
    "info": "info:info",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> Any:
        # Ctrl-C waits, since an extension module that it interrupts prints a traceback.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            return pkgutil.resolve_name(f"{__name__}.{_COMMANDS[name]}") if name in _COMMANDS else None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # for a path that is not in the locale's encoding
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly
        except (SetupError, CompileError, OSError) as error:
            raise click.ClickException(str(error)) from error
        except MemoryError as error:
            raise click.ClickException(f"Out of memory. {error}".strip()) from error
        except KeyboardInterrupt as error:
            number = signal.Signals(error.args[0]) if isinstance(error, Stopped) else signal.SIGINT
            click.echo(f"Stopped by {number.name}.", err=True)
            ctx.exit(128 + number)


@click.group(cls=_Commands)
@click.version_option(__version__, prog_name="rtc-attn")
def main() -> None:
    """LLM inference attention, compiled at run time."""
