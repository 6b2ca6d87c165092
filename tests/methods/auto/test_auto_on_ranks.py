"""Under a launcher, an auto run's ranks share the rows out, and give what one process gives."""

import json
import sys
from dataclasses import replace

import pytest

from flagprompt import Example, FlagpromptError, ScoringOptions, fit, load_run
from flagprompt.tasks.data.infer_task import new_task
from launching import started, torchrun
from samples import TOPICS, as_csv, topical

pytestmark = pytest.mark.usefixtures("tiny_defaults")
# Runs each command, and notes how many records this rank's models were given.
PROGRAM = """
import json, os, sys
from contextlib import redirect_stdout
from flagprompt.cli import app
from flagprompt.parallel import states
from flagprompt.utils.launch import joining

counts, read = [], states.read_states
states.read_states = lambda model, records, *others: counts.append(len(records)) or read(model, records, *others)
with joining(), open(f"out-{os.environ['RANK']}", "w") as out, redirect_stdout(out):
    for words in json.loads(sys.argv[1]):
        app(words, standalone_mode=False)
    print(json.dumps(counts))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="ranks need Linux")
def test_two_ranks_predict_and_evaluate_as_one_process_does(cli, tiny, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit(new_task(list(TOPICS)), topical(9), save_dir="run")
    models = {"model": tiny("flan"), "embedding_model": tiny("xlm-roberta")}
    replace(fit(new_task(list(TOPICS)), topical(60), **models), threshold=0.98).save("cascade")
    odd = [Example({"text": text}, "pet") for text in ("cat dog cat dog cat dog. one two. " * 70, "Я не могу войти")]
    write("rows.csv", as_csv(topical(20, seed=1) + odd))
    write("one.csv", as_csv(topical(1)))
    by_names = ["--labels", ",".join(TOPICS), "--model", str(tiny("flan")), "--embedding-model", str(tiny("bert"))]
    commands = [
        ["evaluate", "--run", "run", "--data", "rows.csv", "--json", "--precision", "fp32"],
        ["predict", "--run", "run", "--data", "rows.csv", "--precision", "fp32"],
        ["predict", "--run", "run", "--data", "one.csv", "--precision", "fp32"],
        ["predict", "--run", "cascade", "--data", "rows.csv", "--precision", "fp32"],
        ["predict", "--run", "cascade", "--data", "one.csv", "--precision", "fp32"],
        ["predict", *by_names, "--data", "rows.csv", "--precision", "fp32"],
    ]
    with started([*torchrun(2), write("job.py", PROGRAM), json.dumps(commands)], tmp_path / "log") as job:
        assert job.wait() == 0, job.output[-3000:]

    evaluation, *lines, _ = map(json.loads, (tmp_path / "out-0").read_text().splitlines())
    alone, *expected = (json.loads(line) for words in commands for line in cli(*words).out.splitlines())
    assert (evaluation["confusion"], evaluation["loss"]) == (alone["confusion"], pytest.approx(alone["loss"], abs=1e-4))
    for line, own in zip(lines, expected, strict=True):
        assert line.pop("probabilities", {}) == pytest.approx(own.pop("probabilities", {}), abs=1e-4)
        assert line == own
    first, second = (json.loads((tmp_path / f"out-{rank}").read_text().splitlines()[-1])[0] for rank in (0, 1))
    assert (first + second, min(first, second) > 0) == (22, True)


def test_sharding_is_refused_before_any_weights_load(tmp_path, monkeypatch, request):
    fit(new_task(list(TOPICS)), topical(9), fast=True, save_dir=tmp_path / "run")
    request.getfixturevalue("no_weights")
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(FlagpromptError, match="each rank reads its own rows; leave out --model-parallel-size"):
        load_run(tmp_path / "run", ScoringOptions(model_parallel_size=2)).predict(["cat"])
