"""The `rtc-attn` command in this process, and Python in a new one. Both return what was printed."""

import os
import subprocess
import sys

from click.testing import CliRunner

from cli import main
from tests.support import ROOT


def run_command(*args, status=0):
    result = CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def run_python(*arguments, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
