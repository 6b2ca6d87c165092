"""The number of steps, and the rows of each."""

import pytest

from flagprompt import FlagpromptError, TrainingOptions
from flagprompt.training.schedule import Schedule


def test_the_schedule():
    def plan(rows, **settings):
        return Schedule.plan(TrainingOptions(**settings), rows, 1.0)

    assert [plan(32).steps, plan(600).steps, plan(10, epochs=2, batch_size=4).steps, plan(3, epochs=0.1).steps] == [
        60,
        225,
        6,
        1,
    ]
    keeping, dropping = plan(10, batch_size=4), plan(10, batch_size=4, drop_last=True)
    assert sorted(index for step in (1, 2, 3) for index in keeping.indices(step)) == list(range(10))
    assert [len(dropping.indices(step)) for step in (1, 2, 3)] == [4, 4, 4]
    assert keeping.indices(1) != keeping.indices(4)
    with pytest.raises(FlagpromptError, match="drop_last leaves nothing"):
        plan(3, drop_last=True)
