"""How Megatron-style tensor parallelism splits a network's layers. Each family holds its own plans."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class TensorPlan:
    """Layers are named by regular expressions for the ends of their paths. Embeddings and heads stay whole."""

    columns: tuple[str, ...]  # column-parallel: each rank computes some of the outputs
    rows: tuple[str, ...]  # row-parallel: each rank reads some of the inputs, and the results are summed
    counts: tuple[str, ...]  # config keys that the number of ranks must divide
    fused: Mapping[str, int] = field(default_factory=dict)  # column-parallel layers that join this many matrices
    shared: tuple[str, ...] = ()  # layers that stay whole, but see only the rank's own heads
    sizes: tuple[str, ...] = ()  # attributes of the split layers' parents that shrink with them
