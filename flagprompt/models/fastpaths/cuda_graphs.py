"""Records a module's forward and backward passes as CUDA graphs, and replays them.

A pass over a few rows launches thousands of short kernels, and Python takes longer to launch each than the GPU takes to
run it. A graph launches them all in one call.
"""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Inputs = dict[str, Tensor]


class _Recording(NamedTuple):
    """Two graphs, and the tensors at whose addresses they read and write."""

    inputs: Inputs
    output: Tensor
    output_gradient: Tensor
    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph  # adds to the parameters' gradients


class CudaGraphs:
    """One recording for each shape of input.

    The recordings share their memory, so a call's backward pass must have run before the next call. They add to the
    gradients that the parameters already have, so those must be zeroed in place between steps.
    """

    def __init__(self, module: nn.Module, run: Callable[[Inputs], Tensor]) -> None:
        """`run` computes with the module's parameters. It must not wait for the device, nor branch on a value."""
        self._module, self._run = module, run
        self._parameters = list(module.parameters())
        self._recordings: dict[Hashable, _Recording | None] = {}
        self._addresses: list[tuple[int, bool, int | None]] = []
        self._stream = torch.cuda.Stream(self._parameters[0].device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, inputs: Inputs) -> Tensor:
        """What `run` gives, and with the same dropout. Copy it before the next call."""
        key = (self._module.training, *((name, tensor.shape) for name, tensor in inputs.items()))
        if key not in self._recordings:
            # The first pass of a shape loads its kernels and makes the gradients. A shape may also never come again.
            self._recordings[key] = None
            return self._run(inputs)
        self._forget_if_moved()
        with torch.cuda.device(self._stream.device):
            recording = self._recordings[key] = self._recordings[key] or self._record(inputs)
        for name, tensor in inputs.items():
            recording.inputs[name].copy_(tensor)
        # Autograd calls a function's backward pass only if some input asks for a gradient.
        return _Replay.apply(recording, torch.empty(0, requires_grad=True))

    def _forget_if_moved(self) -> None:
        """A callback may freeze a layer, for example, and a recording would go on training it."""
        addresses = [(each.data_ptr(), each.requires_grad, _address(each.grad)) for each in self._parameters]
        if addresses != self._addresses:
            self._addresses, self._recordings = addresses, dict.fromkeys(self._recordings)
            self._pool = torch.cuda.graph_pool_handle()

    def _record(self, inputs: Inputs) -> _Recording:
        inputs = {name: tensor.clone() for name, tensor in inputs.items()}
        forward, backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        # A weight that autocast had cached would not be cast again after an update.
        casting = torch.autocast("cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda"), False)
        with self._capturing(forward), casting:
            output = self._run(inputs)
        gradient = torch.empty_like(output)
        with self._capturing(backward), torch.autocast("cuda", enabled=False):
            output.backward(gradient)
        return _Recording(inputs, output.detach(), gradient, forward, backward)

    @contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        """As `torch.cuda.graph`, which also empties the allocator's cache, and so takes longer than the capture."""
        was_collecting = gc.isenabled()
        gc.disable()  # freeing an old graph would break the capture
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    yield
                finally:
                    graph.capture_end()
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)
            if was_collecting:
                gc.enable()


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, recording: _Recording, _: Tensor) -> Tensor:
        context.recording = recording
        recording.forward.replay()
        return recording.output.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None]:
        context.recording.output_gradient.copy_(gradients[0])
        context.recording.backward.replay()
        return None, None
