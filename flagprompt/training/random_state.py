"""Seeds and restores the global random generators, which dropout and new weights draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def set_seed(seed: int, device: torch.device) -> None:
    """Seed Python, NumPy, the CPU and one device. `torch.manual_seed` would seed the caller's other GPUs too."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def keeping_random_state(device: torch.device | None = None) -> Iterator[None]:
    """Restore the generators of Python, NumPy, torch and the device at the block's end."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = [] if device is None or device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
