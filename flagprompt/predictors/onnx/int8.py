"""Quantizes an exported graph's matrices to 8 bits."""

import logging
from pathlib import Path
from typing import Any

from flagprompt.errors import require
from flagprompt.models.loading import errors_only

_BLOCK = 128  # inputs that share a scale
_INT8_PRODUCTS = 4  # ONNX Runtime's `accuracy_level` for quantizing the activations too


def quantize_graph(path: Path) -> None:
    """Rewrite the graph with ONNX Runtime's `MatMulNBits`, which scales each block of each token's activations apart.

    Its `quantize_dynamic` has one scale for a whole batch, so a row's scores would depend on the rows beside it.
    """
    module = _quantizer_module()
    quantizer = module.MatMulNBitsQuantizer(
        str(path), bits=8, block_size=_BLOCK, is_symmetric=True, accuracy_level=_INT8_PRODUCTS
    )
    with errors_only(module.logger):
        quantizer.process()
    for file in path.parent.glob(f"{path.name}*"):  # the new weights would be appended to the old
        file.unlink()
    quantizer.model.save_model_to_file(str(path), use_external_data_format=True)


def _quantizer_module() -> Any:
    """Importing it would set up the program's logging, unless there seems to be a handler already."""
    root, stand_in = logging.getLogger(), logging.NullHandler()
    root.addHandler(stand_in)
    try:
        return require("onnxruntime.quantization.matmul_nbits_quantizer", "onnx")
    finally:
        root.removeHandler(stand_in)
