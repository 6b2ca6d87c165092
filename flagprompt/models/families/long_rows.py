"""What some left-to-right models do differently in long rows: sliding-window attention, and LongRoPE."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

# These give each layer a window or none, and take a mask for each kind. Others with a window use it in every layer.
_MIXES_WINDOWS = ("gemma2", "gemma3_text", "ministral", "qwen2", "qwen3")


def within_window(mask: Tensor, positions: Tensor, config: Any) -> Tensor | dict[str, Tensor]:
    """Add the sliding window, if any, to a packed batch's mask, since transformers uses such a mask as it is.

    `mask` is [rows, 1, queries, keys], and `positions` is [rows, queries]. Further keys are a cached prefix's.
    """
    window, (rows, _, queries, keys) = getattr(config, "sliding_window", None), mask.shape
    if not window or keys <= window:
        return mask
    prefix = torch.arange(keys - queries, device=mask.device).expand(rows, -1)
    distances = positions[:, None, :, None] - torch.cat([prefix, positions], 1)[:, None, None, :]
    sliding = mask.masked_fill(distances >= window, -torch.inf)
    return {"full_attention": mask, "sliding_attention": sliding} if config.model_type in _MIXES_WINDOWS else sliding


def longest_short_row(config: Any) -> int | None:
    """Under LongRoPE (Ding et al., 2024), the length past which a whole row is rotated at other frequencies."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def rotate_rows_apart(decoder: Any, longest_short: int) -> None:
    """Pick LongRoPE's frequencies by each row's length. transformers goes by the batch's, so rows would interact."""
    decoder.register_forward_pre_hook(_without_padding_positions, with_kwargs=True)
    decoder.rotary_emb.forward = partial(_rotation, decoder.rotary_emb, longest_short)


def _without_padding_positions(_: Any, inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """Put padding at position 0, where a packed batch has it already, so that a row's last position is its own."""
    mask, positions = named.get("attention_mask"), named.get("position_ids")
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        return None
    positions = torch.arange(mask.shape[1], device=mask.device) if positions is None else positions
    return inputs, named | {"position_ids": positions * mask[:, -positions.shape[-1] :]}


def _rotation(rotary: Any, longest_short: int, states: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
    """The cosines and sines, each [rows, columns, rotated width]."""
    is_long = position_ids.amax(1)[:, None, None] >= longest_short
    long, short = (
        type(rotary).forward(rotary, states, each) for each in (position_ids, position_ids.clamp(max=longest_short - 1))
    )
    return tuple(torch.where(is_long, *pair) for pair in zip(long, short, strict=True))
