"""Other ways that CUDA and ROCm may be installed: real wheels and mock libraries."""

import os
import subprocess
from pathlib import Path

from tests.support.backends import missing
from tests.support.emulator import COMPILER


def extra_wheel(name):
    """A file or folder of the wheels that cannot share an environment with the `cuda13` extra."""
    path = Path(os.environ.get("EXTRA_WHEELS", "/nonexistent"), name).absolute()
    if not path.exists():
        missing("needs EXTRA_WHEELS, a folder with the wheels that .ci/run installs there")
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def pretend_installed(site, distribution):
    folder = site / f"{distribution.replace('-', '_')}-1.0.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text(f"Name: {distribution}\nVersion: 1.0\n")


def build_library(path, source, *flags, soname=None):
    if not COMPILER:
        missing("needs g++")
    path.parent.mkdir(parents=True, exist_ok=True)
    command = [COMPILER, "-x", "c", "-", "-x", "none", "-shared", "-fPIC", f"-Wl,-soname,{soname or path.name}"]
    subprocess.run([*command, "-o", path, *flags], input=source, text=True, check=True)
    return path
