"""The kinds of language model, one to a file. To add one, write a `Family` and list it here."""

from pathlib import Path

from flagprompt.errors import FlagpromptError
from flagprompt.models.families.causal import Causal
from flagprompt.models.families.family import Family
from flagprompt.models.families.glm import GLM
from flagprompt.models.families.masked import Masked
from flagprompt.models.families.seq2seq import Seq2Seq
from flagprompt.models.loading import load_config
from flagprompt.models.quantization import is_saved_in_nf4

# transformers also lists BART as masked and BERT as causal, so the order matters.
FAMILIES: tuple[type[Family], ...] = (GLM, Seq2Seq, Masked, Causal)


def find_family(folder: Path) -> Family:
    """The first family that recognises the checkpoint in a folder. Only its config is read."""
    config = next(filter(None, (family.own_config(folder) for family in FAMILIES)), None) or load_config(folder)
    is_saved_in_nf4(config)  # it refuses any other quantized form
    for family in FAMILIES:
        if family.recognises(config):
            return family(config)
    raise FlagpromptError(f"transformers has no language model of the type {config.model_type!r}")
