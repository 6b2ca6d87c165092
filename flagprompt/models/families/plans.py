"""How a network's layers are shared out under tensor parallelism. Each family holds its own plans."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class TensorPlan:
    """Layers are named by regular expressions for the ends of their paths. Embeddings and heads stay whole."""

    columns: tuple[str, ...]  # each rank computes some of the outputs
    rows: tuple[str, ...]  # each rank reads some of the inputs, and the results are summed
    counts: tuple[str, ...]  # config keys that the number of ranks must divide
    fused: Mapping[str, int] = field(default_factory=dict)  # columns that hold several matrices side by side
    shared: tuple[str, ...] = ()  # whole layers that see only the rank's own heads
    sizes: tuple[str, ...] = ()  # attributes of the split layers' parents that shrink with them
