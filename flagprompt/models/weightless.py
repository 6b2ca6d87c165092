"""Builds a network from its config alone, for a dry run."""

from typing import Any

import torch


def weightless_network(network_class: Any, config: Any) -> Any:
    """A network on the meta device, whose weights have their shapes and the config's dtype, and take no memory."""
    dtype = config.dtype or torch.float32
    with torch.device("meta"):
        if hasattr(network_class, "from_config"):  # one of the Auto classes
            return network_class.from_config(config, dtype=dtype, trust_remote_code=False)
        return network_class(config).to(dtype)
