"""The compute bound of a roofline model: the least time that a network's matrix products could take on this CPU."""

import re
from collections.abc import Sequence
from functools import cache

import torch

from benchmarks.measuring import seconds
from flagprompt import Example, Predictor
from flagprompt.models.activations import layers_of

_TOKENS, _WIDTH, _INNER = 2048, 768, 3072


@cache
def matmul_rate(precision: str) -> float:
    """FLOP a second of one large matrix product, by the fastest of torch's kernels."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    inputs, weight = torch.randn(_TOKENS, _WIDTH, dtype=dtype), torch.randn(_INNER, _WIDTH, dtype=dtype)
    kernels = [
        lambda: torch.nn.functional.linear(inputs, weight),
        lambda: torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], ""),
    ]
    if precision == "int8":
        rounded, packed = inputs.to(torch.uint8), torch.ops.onednn.qlinear_prepack(weight.to(torch.int8), None)
        rest = (torch.ones(_INNER), torch.zeros(_INNER, dtype=torch.long), None, 1.0, 0, torch.float32, "none", [], "")
        kernels = [lambda: torch.ops.onednn.qlinear_pointwise(rounded, 1.0, 0, packed, *rest)]
    return 2 * _TOKENS * _WIDTH * _INNER / min(seconds(kernel, repeats=10) for kernel in kernels)


def least_seconds(predictor: Predictor, rows: Sequence[Example]) -> float:
    """One forward pass over the rows' tokens, with no padding, at `matmul_rate`. Training takes three times that."""
    total = 0.0
    for part in predictor.parts:
        input_weights, answer_weights = _weight_counts(part.model.network)
        for record in part.strategy(rows).records:
            tokens = len(record.before) + len(record.after)
            if part.model.family.name == "masked":
                tokens = sum(tokens + length for length in set(map(len, record.answers)))
            elif part.model.family.name == "causal":
                tokens = len(record.before) + sum(len(answer) + len(record.after) - 1 for answer in record.answers)
            decoder_tokens = 1 + sum(map(len, {answer[:-1] for answer in record.answers}))
            flop = 2 * (tokens * input_weights + decoder_tokens * answer_weights)
            total += flop / matmul_rate(part.model.hardware.precision)
    return total


def _weight_counts(network: torch.nn.Module) -> tuple[int, int]:
    """How many of the layers' weights multiply each input token, and how many each token of T5's decoder."""
    counts = [0, 0]
    for layer in layers_of(network):
        is_decoder = getattr(layer, "is_decoder", False) and hasattr(layer, "layer")
        for name, weight in layer.named_parameters():
            if weight.dim() == 2:
                # Cross-attention's keys and values come from the input.
                counts[is_decoder and not re.search(r"EncDecAttention\.[kv]", name)] += weight.numel()
    return counts[0], counts[1]
