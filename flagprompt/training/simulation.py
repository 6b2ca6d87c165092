"""Runs a model's own code on fake tensors, which have shapes and no data, and counts the bytes that it allocates.

So every architecture, adapter, objective and precision is covered with no formula of its own. The tensors are always a
CPU's, so that a job for GPUs can be planned on a machine with none.
"""

import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy, deepcopy
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from msgspec import structs
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from flagprompt.cloze import Batch
from flagprompt.errors import FlagpromptError, first_line
from flagprompt.models import Hardware, Model
from flagprompt.models.activations import layers_of, set_checkpointing
from flagprompt.models.quantization import NF4_BYTES, quantizable
from flagprompt.parallel.ranks import Group
from flagprompt.parallel.tensor import split_network
from flagprompt.training.objectives import Objective


class PassBytes(NamedTuple):
    """The peak of one training pass, above the weights."""

    alone: int  # if each gradient is taken away once it is whole, or is added to one that is there already
    with_gradients: int  # if the gradients pile up, as they do in a step's first pass


class Simulation:
    """One rank's share of a model, before ZeRO partitions it.

    Attributes:
        is_split: Whether it is one of several tensor-parallel shares.
        weight_bytes: What the weights take.
        parameters: How many there are, of which `trained` are trained.
        largest_tensor: The number of weights in the largest parameter.
        largest_whole: The same among the trained ones, as they are before tensor parallelism splits them.
        largest_layer: The same in the largest transformer block.
        unpacked_bytes: What the largest nf4 matrix takes while it is multiplied.
    """

    def __init__(self, model: Model, hardware: Hardware, is_trained: bool, tensor_size: int, on_ranks: bool) -> None:
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self._model = model = copy(model)
        self.is_split = tensor_size > 1
        model.family = deepcopy(model.family)  # growing the embeddings changes the config
        with self._refusing(), torch.device("meta"):
            network = model.read_network()
            self.largest_whole = max((each.numel() for each in network.parameters() if each.requires_grad), default=0)
            if self.is_split:
                for parameter, split in split_network(network, model.family, Group(0, tensor_size, None)).items():
                    parameter.data = split.shard(parameter.data)
            if on_ranks:
                for parameter in network.parameters():
                    parameter.data = parameter.data.to(hardware.dtype)
            else:
                is_frozen = model.adapter is not None or not is_trained
                Hardware(torch.device("meta"), hardware.precision).place(network, narrow=is_frozen)
        with self._fake:
            _move_to_cpu(network)
        model.hold(network, Hardware(torch.device("cpu"), hardware.precision), is_whole=False, placement=self)
        if hardware.device.type != "cpu":
            _use_gpu_kernels(network)

        in_nf4 = quantizable(network) if model.is_in_nf4(hardware.quantization) else []
        packed = {network.get_submodule(name).weight for name in in_nf4}
        sizes = {each: each.numel() for each in network.parameters()}
        self.weight_bytes = sum(n * (NF4_BYTES if each in packed else each.itemsize) for each, n in sizes.items())
        self.unpacked_bytes = max((each.nbytes for each in packed), default=0)
        self.parameters, self.largest_tensor = sum(sizes.values()), max(sizes.values())
        self.trained = sum(n for each, n in sizes.items() if each.requires_grad and is_trained)
        self.largest_layer = max(
            (sum(map(sizes.__getitem__, one.parameters())) for one in layers_of(network)), default=0
        )

    def run(self, work: Callable[[], Tensor]) -> Tensor:
        """It is the model's `Placement`, so that the model leaves these weights as they are."""
        return work()

    def training_pass(self, objective: Objective, batch: Batch, checkpoint_activations: bool) -> PassBytes:
        model = self._model.train()
        set_checkpointing(model.network, checkpoint_activations)
        with self._counting() as count:
            trained = [each for each in model.parameters() if each.requires_grad]
            hooks = [each.register_post_accumulate_grad_hook(count.take_gradient) for each in trained]
            objective(model, _in_one_pass(batch))[0].backward()
        for hook in hooks:
            hook.remove()
        return PassBytes(count.peak, count.peak_with_gradients)

    def scoring_pass(self, batch: Batch) -> int:
        with self._counting() as count, torch.no_grad():
            self._model.eval()(_in_one_pass(batch))
        return count.peak

    @contextmanager
    def _counting(self) -> Iterator[_ByteCount]:
        with self._refusing(), self._fake, _ByteCount(self._model) as count:
            yield count

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except FlagpromptError:
            raise
        except Exception as error:  # such as a mixture of experts, in which the weights decide the shapes
            raise FlagpromptError(
                f"the memory of {self._model.source.name} can't be estimated, as it doesn't run without its weights "
                f"({type(error).__name__}: {first_line(error)})"
            ) from error


class _ByteCount(TorchDispatchMode):
    """Follows each new tensor's storage until it is freed."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._known = weakref.WeakSet(each.untyped_storage() for each in (*model.parameters(), *model.buffers()))
        self._live = self._gradients = self.peak = self.peak_with_gradients = 0

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        if operation is torch.ops.aten._local_scalar_dense.default:
            return 0  # a fake tensor has no value to branch on, and such branches are shortcuts or checks
        result = operation(*arguments, **named or {})
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, Tensor) and (storage := tensor.untyped_storage()) not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self._live += size
        self.peak = max(self.peak, self._live)
        self.peak_with_gradients = max(self.peak_with_gradients, self._live + self._gradients)

    def take_gradient(self, parameter: Tensor) -> None:
        parameter.grad = None
        self._gradients += parameter.nbytes


def _move_to_cpu(network: nn.Module) -> None:
    """Replace each meta tensor with a fake one, under which autocast and the choice of kernels work. Ties stay."""

    @cache
    def fake(tensor: Tensor) -> Tensor:
        empty = torch.empty(tensor.shape, dtype=tensor.dtype)
        return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty

    for module in network.modules():
        for name, value in [*module._parameters.items(), *module._buffers.items(), *vars(module).items()]:
            if isinstance(value, Tensor):
                setattr(module, name, fake(value))


def _in_one_pass(batch: Batch) -> Batch:
    """The batch without the decodings and the loss whose shapes depend on values. They take no more memory."""
    pvp = structs.replace(batch.pvp, decoding="parallel", loss="cross-entropy", shared_masks=False)
    return replace(batch, pvp=pvp)


def _use_gpu_kernels(network: nn.Module) -> None:
    """Make the operations that keep other tensors on a GPU than on a CPU do as they would there."""
    for module in network.modules():
        if isinstance(module, nn.Dropout):
            module.forward = partial(_fused_dropout, module)  # type: ignore[method-assign]
        elif type(module) is nn.LayerNorm:
            module.forward = partial(_layer_norm_in_fp32, module)  # type: ignore[method-assign]
        elif type(module).__name__.endswith("Attention"):
            # A CPU has no fused attention with dropout. A GPU's keeps no more than it does without.
            module.register_forward_pre_hook(lambda attention, _: setattr(attention, "training", False))


def _fused_dropout(layer: nn.Dropout, states: Tensor) -> Tensor:
    """Its mask takes one byte for each value."""
    return torch.native_dropout(states, layer.p, True)[0] if layer.training and layer.p else states


def _layer_norm_in_fp32(layer: nn.LayerNorm, states: Tensor) -> Tensor:
    weight, bias = (None if each is None else each.float() for each in (layer.weight, layer.bias))
    return functional.layer_norm(states.float(), layer.normalized_shape, weight, bias)
