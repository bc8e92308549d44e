"""`rtc-attn cache`"""

from __future__ import annotations

import click

from rtc_attn.jit import cache as disk


@click.group()
def cache() -> None:
    """Look at or empty the disk cache of kernels. RTC_ATTN_CACHE_DIR moves it."""


@cache.command("list")
def list_entries() -> None:
    """Show every kernel in the cache."""
    lines = []
    for path in disk.entry_paths():
        entry = disk.read(path)
        if entry is None:
            lines.append(f"damaged  {path.name}")
        else:
            about = entry.about
            lines.append(f"{about['target']:8} {about['label']}  ({about['compiler']}, {len(entry.code) >> 10} KiB)")
    for line in sorted(lines):
        click.echo(line)
    click.echo(f"{len(lines)} kernels in {disk.directory()}")


@cache.command()
def clear() -> None:
    """Remove every kernel. Other files in the folder stay."""
    click.echo(f"Removed {disk.clear()} files from {disk.directory()}")
