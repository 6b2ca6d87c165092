"""What tells one function or object of a user's from another."""

import os
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest
import torch

from flagprompt.utils.identity import identity

PROGRAM = """
import enum, functools, logging, re, dataclasses
import numpy as np, torch
from pathlib import Path

POWER, WORDS, log = 2, {"one", "two", "three"}, logging.getLogger("mine")

class Mode(enum.Enum):
    SUM = 1

@dataclasses.dataclass
class Settings:
    scale: float = 0.5
    where: Path = Path("here")

@functools.cache
def helper(x):
    return x ** POWER + len(WORDS)

class Loss(torch.nn.Module):
    floor = 0.1

    def __init__(self, gamma):
        super().__init__()
        self.gamma, self.settings, self.table = gamma, Settings(), np.arange(2000)
        self.inner, self.mode, self.rule = torch.nn.CrossEntropyLoss(label_smoothing=0.2), Mode.SUM, re.compile("a+")
        self.register_buffer("weights", torch.tensor([1.0, 3.0], dtype=torch.bfloat16))

    @property
    def twice(self):
        return 2 * self.gamma

    @torch.no_grad()
    def forward(self, x, *, shift=7):
        import math
        log.debug("called")
        return [torch.exp(helper(each)) + math.pi + shift for each in x]

value = Loss(1.5)
"""


def of_program(text):
    scope = {"__name__": __name__}
    exec(text, scope)
    return identity(scope["value"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Loss(1.5)", "Loss(2.5)"),
        ("= 2, {", "= 3, {"),
        ("x ** POWER", "x * POWER"),
        ("floor = 0.1", "floor = 0.2"),
        ("float = 0.5", "float = 0.6"),
        ("np.arange(2000)", "np.where(np.arange(2000) == 999, 0, np.arange(2000))"),
        ("value = Loss(1.5)", "value = Loss(1.5); value.table[999] = 0"),
        ("value = Loss(1.5)", "value = Loss(1.5); value.weights[1] = 2"),
        ("smoothing=0.2", "smoothing=0.3"),
        ("2 * self.gamma", "3 * self.gamma"),
        ("shift=7", "shift=8"),
        ("torch.exp", "torch.log"),
    ],
)
def test_a_change_anywhere_is_noticed(old, new):
    assert len({of_program(PROGRAM), of_program(PROGRAM.replace(old, new)), None}) == 3


def test_comments_and_line_numbers_do_not_count():
    assert of_program("# a note\n\n" + PROGRAM) == of_program(PROGRAM)


def test_lambdas_closures_and_partials_are_told_apart():
    def scaled(by):
        return lambda x: x * by

    values = [lambda x: x + 1, lambda x: x + 2, scaled(1), scaled(2), partial(np.add, 1), partial(np.subtract, 1)]
    assert len({*map(identity, values), None}) == len(values) + 1
    assert identity(scaled(1)) == identity(scaled(1))


def test_it_is_the_same_in_every_process():
    text = "from flagprompt.utils.identity import identity\nA = {'x', 'y', 'z'}\n"
    text += "print(identity(lambda word: word in A or word in {'p', 'q', 'r'}))"
    runs = [[sys.executable, "-c", text]] * 2
    printed = {
        subprocess.check_output(run, env=os.environ | {"PYTHONHASHSEED": str(seed)}) for seed, run in enumerate(runs)
    }
    assert len(printed) == 1
    assert b"None" not in printed.pop()


def test_what_cannot_be_read_has_no_identity():
    lock = threading.Lock()
    assert identity(lambda: lock) is None


def test_tensors_can_count_by_shape():
    one, other, wider = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), torch.nn.Linear(2, 3)
    shapes = [identity(layer, by_shape=list(layer.parameters())) for layer in (one, other, wider)]
    assert identity(one) != identity(other)
    assert shapes[0] == shapes[1] != shapes[2]


def test_code_that_reads_a_file_or_the_environment_has_none(tmp_path):
    import os

    assert identity(lambda: float(os.environ["GAMMA"]), may_read=False) is None
    assert identity(lambda: (tmp_path / "gamma").read_text(), may_read=False) is None
    assert identity(lambda: os.sep, may_read=False) is not None
