"""What the tests share: back ends, oracles, inputs, case lists and the emulator. No module here is a test."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
