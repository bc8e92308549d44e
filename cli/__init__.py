"""The `rtc-attn` command."""

from __future__ import annotations

from typing import Any

import click

from rtc_attn import CompileError, SetupError, __version__

from .bench import bench
from .cache import cache
from .demo import demo
from .info import info
from .warm import compile_command


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly
        except (SetupError, CompileError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, commands=[bench, cache, compile_command, demo, info])
@click.version_option(__version__, prog_name="rtc-attn")
def main() -> None:
    """LLM inference attention, compiled at run time."""
