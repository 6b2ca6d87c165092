"""Models that score records. Only this package knows a model's family."""

from flagprompt.models.base import ClozeOutput, Model
from flagprompt.models.cloze_model import ClozeModel
from flagprompt.models.encoder_model import EncoderModel
from flagprompt.models.hardware import Hardware
from flagprompt.models.head_model import HeadModel

__all__ = ["ClozeModel", "ClozeOutput", "EncoderModel", "Hardware", "HeadModel", "Model"]
