"""A training that breaks off resumes from its last checkpoint."""

import pytest
import torch

from flagprompt import FlagpromptError, LabelLoss, load_run
from samples import reviews


class Interrupted(LabelLoss):
    """Raises KeyboardInterrupt after `calls` forward calls. A step is one call on these small rows."""

    def __init__(self, calls=None):
        super().__init__()
        self.calls = calls
        self.offset = torch.nn.Parameter(torch.ones(1))

    def __getstate__(self):
        """Where it breaks off is no part of the loss."""
        return {name: value for name, value in vars(self).items() if name not in ("calls", "_made_with")}

    def forward(self, model, batch):
        if self.calls == 0 and self.training:
            raise KeyboardInterrupt
        self.calls = self.calls and self.calls - 1
        loss, count = super().forward(model, batch)
        return loss * self.offset.sum(), count


def test_resuming_gives_the_unbroken_run(train, weights, tmp_path):
    settings = {"steps": 9, "save_interval": 2, "eval_interval": 3, "dev": reviews(4), "log_interval": 3}
    whole_objective, last_objective = Interrupted(), Interrupted(5)
    unbroken = train(objective=whole_objective, save_dir=tmp_path / "whole", **settings)
    with pytest.raises(KeyboardInterrupt):
        train(objective=Interrupted(5), save_dir=tmp_path, resume=True, **settings)
    with pytest.raises(FlagpromptError, match="didn't finish"):
        load_run(tmp_path)
    with pytest.raises(FlagpromptError, match="stopped after step 4; go on with --resume"):
        train(objective=Interrupted(), save_dir=tmp_path, **settings)
    with pytest.raises(FlagpromptError, match=r"other settings \(lr\)"):
        train(objective=Interrupted(), save_dir=tmp_path, resume=True, lr=1, **settings)

    resumed = train(objective=last_objective, save_dir=tmp_path, resume=True, **settings)
    assert weights(resumed).equal(weights(unbroken))
    assert last_objective.offset.equal(whole_objective.offset)
    assert last_objective.offset != 1
    assert resumed.training["history"] == unbroken.training["history"]
    finished = train(objective=Interrupted(0), save_dir=tmp_path, resume=True, **settings)
    assert weights(finished).equal(weights(unbroken))


def test_a_damaged_checkpoint_is_an_error(train, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(objective=Interrupted(3), save_dir=tmp_path, save_interval=1)
    next(tmp_path.glob("checkpoints/step-00000003/*.safetensors")).write_bytes(b"half")
    with pytest.raises(FlagpromptError, match="step-00000003 is damaged"):
        train(objective=Interrupted(), save_dir=tmp_path, resume=True)


def test_a_loss_that_is_not_finite_stops_the_run(train, tmp_path):
    class Diverging(Interrupted):
        def forward(self, model, batch):
            loss, count = super().forward(model, batch)
            return loss * (float("nan") if self.calls == 0 else 1), count

    with pytest.raises(FlagpromptError, match="not finite at step 3"):
        train(objective=Diverging(3), save_dir=tmp_path, save_interval=1)
    assert max(path.name for path in (tmp_path / "checkpoints").iterdir()) == "step-00000002"
    assert not (tmp_path / "flagprompt.json").exists()
