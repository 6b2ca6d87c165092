"""Turns examples into cloze inputs: token ids around a blank, and the answers that may fill it."""

from flagprompt.cloze.collate import CollateStrategy, collate_strategy, head_strategy, probe_strategy
from flagprompt.cloze.records import Batch, Record
from flagprompt.cloze.tokenization.tokenizer import COMMANDS, CommandToken, InputForm, TokenizerAdapter

__all__ = [
    "COMMANDS",
    "Batch",
    "CollateStrategy",
    "CommandToken",
    "InputForm",
    "Record",
    "TokenizerAdapter",
    "collate_strategy",
    "head_strategy",
    "probe_strategy",
]
