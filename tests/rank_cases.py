"""Cases that run the same way in one process and on a launcher's ranks.

Run as a script, it works through a JSON file of cases and writes each rank's results beside it.
"""

import gc
import json
import os
import runpy
import signal
import sys
import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import pytest
import torch

from flagprompt import (
    ClozeModel,
    FlagpromptError,
    HeadModel,
    LabelLoss,
    MethodOptions,
    PromptOptions,
    ScoringOptions,
    Trainer,
    TrainingOptions,
    collate_strategy,
    fit,
    zero_shot,
)
from flagprompt.cli import main
from flagprompt.cloze import head_strategy
from flagprompt.models import Hardware
from flagprompt.parallel.config import Config
from flagprompt.parallel.shards import Shards
from samples import (
    MULTI,
    choice_rows,
    choice_task,
    probabilities,
    referent_rows,
    referent_task,
    reviews,
    sentiment,
    two_patterns,
)

TASKS = {
    "single": (sentiment(), reviews(13)),
    "multi": (sentiment(verbalizer=MULTI), reviews(13)),
    "stepwise": (sentiment(verbalizer=MULTI, decoding="stepwise"), reviews(13)),
    "choice": (choice_task(), choice_rows() * 4 + choice_rows()[:1]),
    "hinge": (choice_task(decoding="stepwise", loss="hinge", shared_masks=True), choice_rows() * 4 + choice_rows()[:1]),
    "free": (referent_task(), referent_rows() * 2 + referent_rows()[:1]),
    "head": (sentiment(), reviews(13)),
}


def held_parameters(model):
    return sum(getattr(parameter, "ds_tensor", parameter).numel() for parameter in model.network.parameters())


class Watched(LabelLoss):
    """Notes what this rank holds, can count by tokens with a parameter of its own, and can break off."""

    def __init__(self, by_tokens=False, fault=None, fault_step=None):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(3)) if by_tokens else None
        self.fault, self.fault_step, self.seeds, self.held = fault, fault_step, set(), {}

    def __getstate__(self):
        """Where it breaks off is no part of the loss, so a job with no fault resumes one that had."""
        return {"scale": self.scale}

    def forward(self, model, batch):
        self.seeds.add(torch.initial_seed())  # each step has its own
        fault = self.fault if len(self.seeds) == self.fault_step else None
        if fault in ("interrupt", "memory"):
            raise KeyboardInterrupt if fault == "interrupt" else torch.OutOfMemoryError
        if fault == "term":
            signal.raise_signal(signal.SIGTERM)
        if fault == "kill" and os.environ["RANK"] == "1":
            signal.raise_signal(signal.SIGKILL)
        if fault == "stall" and os.environ["RANK"] == "1":
            time.sleep(600)
        if not self.held or len(self.seeds) == 2:
            self.held = {"parameters": held_parameters(model), "moments": held_moments(model)}
        loss, count = super().forward(model, batch)
        if fault == "nan" and os.environ["RANK"] == "1":
            loss = loss * float("nan")
        if self.scale is None:
            return loss, count
        return loss * self.scale.mean(), sum(len(record.before) for record in batch.records)


def held_moments(model):
    if model.placement is None:
        return None
    return sum(state["exp_avg"].numel() for state in model.placement.engine.basic_optimizer.state.values() if state)


def train(folder, out, task="multi", dev=False, objective=None, **settings):
    """Ten steps over 13 rows in batches of 4: each epoch ends with one row, which leaves a rank with none."""
    definition, rows = TASKS[task]
    if task == "head":
        model = HeadModel.from_pretrained(folder, definition)
        strategy = head_strategy(definition, model.tokenizer)
    else:
        model = ClozeModel.from_pretrained(folder)
        strategy = collate_strategy(definition, model.tokenizer)
    watched = Watched(**objective or {})
    usual = {"steps": 10, "batch_size": 4, "lr": 1e-3, "precision": "fp32", "log_interval": 1, "save_dir": out}
    trainer = Trainer(
        objective=watched, **{name: value for name, value in (usual | settings).items() if value is not None}
    )
    predictor = trainer.train(model, rows, rows[:5] if dev else None, collate_fn=strategy)
    return {
        "probabilities": probabilities(predictor, rows).tolist(),
        "training": predictor.training,
        "scale": None if watched.scale is None else watched.scale.tolist(),
        **watched.held,
    }


def method(folder, out, name, **given):
    rows = TASKS["multi"][1]
    given = {"steps": 4, "batch_size": 4, "lr": 2e-3, "precision": "fp32", "save_dir": out} | given
    options = {"settings": MethodOptions.picked(given), "options": TrainingOptions.picked(given)}
    unlabeled = reviews(24)[13:] if "pet" in name and name != "adapet" else ()
    predictor = fit(two_patterns(MULTI), rows, method=name, model=folder, unlabeled=unlabeled, **options)
    return {"probabilities": probabilities(predictor, rows).tolist()}


def train_in_fp16(**arguments):
    """A CPU computes in fp16 too slowly for users, but well enough to test loss scaling."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Hardware, "choose", lambda options: Hardware(torch.device("cpu"), "fp16"))
        if "RANK" in os.environ:
            from deepspeed.accelerator import get_accelerator

            patch.setattr(get_accelerator(), "is_fp16_supported", lambda: True)
        return train(**arguments, precision="fp16")


def score(folder, out, task, counts=(1, 2, 3, 13), **settings):
    definition, rows = TASKS[task]
    predictor = zero_shot(definition, folder, PromptOptions(), ScoringOptions(precision="fp32", **settings))
    results = [probabilities(predictor, rows[:count]).tolist() for count in counts]
    return {
        "probabilities": [value for result in results for value in result],
        "parameters": held_parameters(predictor.model),
    }


def logits(folder, out, **settings):
    """Over the whole vocabulary, with the states and the answers' tokens alone beside them."""
    definition, rows = TASKS["single"]
    model = zero_shot(definition, folder, PromptOptions(), ScoringOptions(precision="fp32", **settings)).model
    batch = collate_strategy(definition, model.tokenizer)(rows[:2])
    with torch.no_grad():
        whole, few = model(batch, logits_at=[(0, 0), (1, 0)]), model(batch, states=True)
    found = {"logits": whole.logits.nan_to_num(neginf=-1e9), "scores": few.scores, "states": few.states}
    words = model.network.get_input_embeddings().weight
    return {name: tensor.tolist() for name, tensor in found.items()} | {"rows": len(words)}


def unpatched(then, **arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLAGPROMPT_FAST_PATHS", "0")
        return globals()[then](**arguments)


def switch_precision(folder, out, **settings):
    """Scores in bf16 and fp32 by turns, as an ensemble with patterns of both kinds does."""
    definition, rows = TASKS["multi"]
    model, results, placements = ClozeModel.from_pretrained(folder), [], []
    for precision in ("bf16", "fp32", "bf16", "fp32"):
        options = ScoringOptions(precision=precision, **settings)
        results.append(
            probabilities(zero_shot(definition, model, PromptOptions(calibrate=False), options), rows).tolist()
        )
        placements.append(model.placement)
    return {"probabilities": results, "loads": len(set(placements))}


def private_memory():
    """Bytes that are this process's alone, which mapped files are not."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))


def load(folder, out, **settings):
    """The most private memory that loading takes at any tensor's copy."""
    gc.collect()
    model, peak, start = ClozeModel.from_pretrained(folder), [0], private_memory()

    class Sampling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function in (torch.Tensor.to, torch.Tensor.clone):
                peak[0] = max(peak[0], private_memory() - start)
            return function(*args, **kwargs or {})

    with Sampling():
        options = ScoringOptions(precision="fp32", **settings)
        Shards(model, options, Config.load(options.deepspeed_config)).load()
    return {"peak": peak[0]}


def command(folder, out, words, script=None):
    """The command line, or a script, as the launcher would call it."""
    words = [word.format(model=folder, out=out) for word in [f"--local_rank={os.environ['LOCAL_RANK']}", *words]]
    with redirect_stdout(StringIO()) as printed:
        try:
            sys.argv = [script or "flagprompt", *words]
            runpy.run_path(script, run_name="__main__") if script else main(words)
        except SystemExit as stop:
            return {"status": stop.code, "printed": printed.getvalue()}
    return {"status": 0, "printed": printed.getvalue()}


def run_case(kind, **arguments):
    try:
        return globals()[kind](**arguments)
    except (FlagpromptError, KeyboardInterrupt) as error:
        return {"error": str(error)}


if __name__ == "__main__":
    path, results, start = Path(sys.argv[-1]), {}, time.monotonic()
    for name, case in json.loads(path.read_text()).items():
        print(f"case {name} at {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
        if case["kind"] != "command":
            case.setdefault("rank_timeout", 120)
        # A lone case is a job like a user's, whose errors end the process.
        results[name] = run_case(**case) if name != "job" else globals()[case.pop("kind")](**case)
    path.with_name(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(results))
