"""What each engine holds on a device at the moments when its memory may peak. It follows the engines' own code."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from flagprompt.training.simulation import PassBytes, Simulation

Parts = dict[str, float]  # bytes, by what they hold


class Passes(NamedTuple):
    """What a job's largest passes allocate."""

    training: PassBytes = PassBytes(0, 0)
    scoring: int = 0
    accumulates: bool = False  # whether any step takes several passes


def in_one_process(model: Simulation, passes: Passes, keeps_gradients: bool = False) -> list[Parts]:
    """In a backward pass, and while scoring. Trained weights are in fp32, and Adam keeps two moments for each."""
    held: Parts = {"weights": model.weight_bytes, "optimizer": 8 * model.trained}
    if keeps_gradients:
        return [plus(held, gradients=4 * model.trained, activations=max(passes.training.alone, passes.scoring))]
    return [plus(held, **_piling_up(passes, 4 * model.trained)), plus(held, activations=passes.scoring)]


def on_a_rank(
    model: Simulation, passes: Passes, zero: Mapping[str, Any], width: int, copies: int, recomputes: bool
) -> tuple[list[Parts], float]:
    """As `in_one_process`, and in Adam's step and while saving. Also the bytes that are offloaded to the host.

    `zero` is the config's ZeRO section, and `width` the bytes of a weight. There are `copies` data-parallel ranks.
    """
    stage, share = zero["stage"], model.trained / copies
    offloaded = {name for name in ("optimizer", "param") if zero.get(f"offload_{name}", {}).get("device") == "cpu"}
    # A checkpoint gathers each tensor whole, with its two moments. Joining the last takes as much again.
    saving: Parts = {"buffers": 4 * 4 * model.largest_whole}
    if stage == 0:
        moments = in_one_process(model, passes)
        return [*moments, *[plus(moments[-1] | {"activations": 0}, **saving)] * model.is_split], 0

    # Beside the moments, ZeRO has fp32 master weights. At stage 3 in fp32, those are the weights themselves.
    held: Parts = {"weights": model.weight_bytes, "optimizer": (8 if (stage, width) == (3, 4) else 12) * share}
    bucket = width * zero["reduce_bucket_size"] * (model.trained > 0)
    joined = width + 4 * (width < 4)  # a step copies its gradients into one tensor, and widens that to fp32
    backward: Parts = {"activations": passes.training.alone}
    scoring: Parts = {"activations": passes.scoring}
    if stage == 3:
        held = plus(held | {"weights": model.weight_bytes / copies}, gradients=width * share, buffers=bucket)
        in_use = max(model.largest_tensor, model.largest_layer * recomputes)
        spare = zero["stage3_prefetch_bucket_size"] + zero["stage3_max_reuse_distance"]
        gathered = width * min(model.parameters, in_use + min(spare, zero["stage3_max_live_parameters"]))
        scoring["buffers"] = gathered
        backward["buffers"] = gathered + width * model.largest_tensor  # a reduce-scatter copies what it sends
        step: Parts = {"buffers": joined * min(share, zero["sub_group_size"] + model.largest_tensor / copies)}
    else:
        if stage == 1:
            backward = _piling_up(passes, width * model.trained)
        elif "optimizer" not in offloaded:
            # A later pass's share of the gradients is gathered apart, and then added to the first's.
            backward["gradients"] = width * share * (1 + passes.accumulates)
        backward["buffers"] = bucket * (2 if zero.get("overlap_comm") else 1)
        step = {"gradients": width * share, "buffers": joined * share}

    on_host = held.pop("weights") if "param" in offloaded else 0
    if "optimizer" in offloaded:
        # It has the master weights, the moments and the step's gradients, all in fp32.
        on_host += 16 * share + held.pop("gradients", 0)
        held["optimizer"], step = 0, {}
    return [plus(held, **moment) for moment in (backward, step, scoring, saving)], on_host


def plus(parts: Mapping[str, float], **more: float) -> Parts:
    return {name: parts.get(name, 0) + more.get(name, 0) for name in {**parts, **more}}


def _piling_up(passes: Passes, gradients: float) -> Parts:
    """A pass frees its activations as it makes the gradients, so a step's first pass never holds all of both."""
    alone = passes.training.alone
    peak = max(gradients, alone + gradients if passes.accumulates else passes.training.with_gradients)
    # The peak comes either as the backward pass starts, or as it ends.
    activations = alone if alone > gradients else peak - gradients
    return {"gradients": peak - activations, "activations": activations}
