"""A method refuses the models, tasks and options that it can't use."""

import pytest
from fitting import TEXTS, train

from flagprompt import (
    FlagpromptError,
    load_task,
)


@pytest.mark.parametrize(
    ("name", "method", "given", "message"),
    [
        ("gpt2", "adapet", {}, "adapet needs a masked model"),
        ("t5", "pet", {"alpha": 1e-4, "unlabeled": TEXTS}, "language-model loss needs a masked model"),
        ("glm", "pet", {"student": "head", "unlabeled": TEXTS}, "no classification head"),
        ("bert", "pet", {}, "give --unlabeled"),
        ("bert", "ipet", {"pattern": 0, "unlabeled": TEXTS}, "two patterns"),
        ("bert", "finetune", {"temperature": 3}, "no use for --temperature; try --method pet"),
        ("bert", "supervised", {"demonstrations": 1}, "no use for --demonstrations"),
        ("bert", "finetune", {"demonstrations": 6, "max_length": 20}, "12 demonstrations within max_length 20"),
        ("bert", "finetune", {"lora_rank": 4}, "goes with peft lora"),
        ("bert", "adapet", {"task": load_task("stsb")}, "not for a regression task"),
    ],
)
def test_a_wrong_pairing_is_refused_before_any_weights_load(tiny, no_weights, name, method, given, message):
    with pytest.raises(FlagpromptError, match=message):
        train(tiny(name), method, **given)
