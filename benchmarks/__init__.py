"""The measurements behind docs/performance.md. `python -m benchmarks`, run in a checkout, lists them."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
