"""What the tests share: back ends, oracles, case lists and the emulator."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
