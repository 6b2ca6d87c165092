"""Every option of every command has an effect that shows, or is refused.

The options come from the app itself, so a new one fails here until it has a trial. A trial runs a command with and
without its option, and compares what comes out. A run counts by what it predicts, not by the settings that it records.
"""

import gc
import io
import json
import logging
import re
import shlex
import shutil
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import onnxruntime
import pandas
import pytest
import torch
import typer
from accelerate.tracking import MLflowTracker

from flagprompt import ScoringOptions, load_run
from flagprompt.cli import app, main
from flagprompt.methods.catalog import METHODS
from flagprompt.training.engine import Engine
from samples import TASK, reviews

COMMANDS = typer.main.get_command(app).commands
FLAGS = {name: {flag.opts[0]: flag for flag in command.params} for name, command in COMMANDS.items()}

_SCORERS = {
    "a run": "--run finetuned",
    "an auto run": "--run auto",
    "an export": "--run exported",
    "a task": "--task task.toml --model model",
    "labels": "--labels negative,positive --model model",
    "labels and an encoder": "--labels negative,positive --embedding-model encoder",
}
_TRAIN = "train --train rows.csv --out out/run --model model"
_STEPS = "--task task.toml --steps 2 --lr 0.01 --batch-size 5"
WAYS = {
    **{f"predict with {name}": f"predict --data rows.csv {words}" for name, words in _SCORERS.items()},
    **{f"evaluate with {name}": f"evaluate --data rows.csv {words}" for name, words in _SCORERS.items()},
    **{f"suggest with {name}": f"suggest --data rows.csv {w}" for name, w in _SCORERS.items() if "--run" in w},
    **{f"explain with {name}": f"explain --data rows.csv --rows 2 {words}" for name, words in _SCORERS.items()},
    "show": "show --data rows.csv",
    "show a task": "show --data rows.csv --task task.toml --model model",
    "show a model": "show --data rows.csv --model model",
    "search": "search --train rows.csv --out out/task.toml --model model",
    "search with a task": "search --train rows.csv --out out/task.toml --model model --task task.toml",
    "search patterns": "search --train rows.csv --out out/task.toml --model model --task task.toml --patterns "
    "--generator t5",
    "export": "export --run finetuned --out out/run",
    "tasks": "tasks",
    "experiment": "experiment grid.toml --out out/grid",
    "train auto": f"{_TRAIN} --embedding-model encoder",
    "train auto with an encoder": "train --train rows.csv --out out/run --model encoder",
    "train zero-shot": f"{_TRAIN} --method zero-shot --demonstrations 3",
    **{f"train {name}": f"{_TRAIN} --method {name} {_STEPS}" for name in ("finetune", "supervised", "adapet")},
    **{f"train {name}": f"{_TRAIN} --method {name} {_STEPS}" for name in ("soft-verbalizer", "t-few")},
    "train pet": f"{_TRAIN} --method pet {_STEPS} --student-steps 2",
    "train ipet": f"{_TRAIN} --method ipet {_STEPS} --student-steps 2 --generations 2",
}
# These are costly, or share their code with another way. The quick tests try on them only what no other way honours.
SLOW_WAYS = {"train supervised", "train adapet", "train pet", "train ipet", "train auto with an encoder", "export"}
SLOW_WAYS |= {"evaluate with an export", "evaluate with labels and an encoder", "suggest with an export"}
SLOW_WAYS |= {"search patterns", "train soft-verbalizer", "train t-few"}
SLOW_WAYS |= {way for way in WAYS if way.startswith("explain") and way != "explain with an auto run"}


@dataclass(frozen=True)
class Trial:
    value: str = ""
    against: str = ""  # the flags to compare it with, if not simply its absence
    given: str = ""  # in both commands: the circumstances in which it can show
    needs: str = ""  # in both commands; it is also tried without these
    file: str = ""  # the rows to read
    before: str | None = None  # the command runs once before, with these flags
    edits: str = ""  # a file that the user then changes
    shows_in: str = "results"
    refusal: str = ""  # what an error may say in place of its name


TRIALS = {
    # What is read
    "--data": Trial("other.csv"),
    "--train": Trial("other.csv"),
    "--dev": Trial("dev.csv"),
    "--unlabeled": Trial("other.csv", refusal="unlabeled|calibration"),
    "train auto --unlabeled": Trial("other.csv", shows_in="passes"),  # cross-validation says whether they are kept
    "--text-column": Trial("second", file="columns.csv"),
    "--label-column": Trial("verdict", file="columns.csv"),
    "predict --label-column": Trial("remark", file="notes.csv"),
    "suggest --label-column": Trial("verdict", file="half-done.csv"),
    "explain --label-column": Trial("remark", file="notes.csv"),
    "--sheet": Trial("second", against="--sheet first", file="sheets.xlsx"),
    "--encoding": Trial("latin-1", file="accents.csv"),
    "--separator": Trial("semicolon", against="--separator comma", file="separators.csv"),
    "--header-row": Trial("21", file="stacked.csv"),
    "--pair": Trial(against="--no-pair", file="pairs.csv", refusal="no model at hand can compare"),
    "--multi-label": Trial(refusal="single-label"),
    "search --multi-label": Trial("--no-multi-label", against="--multi-label"),
    "--describe": Trial("negative=bad"),
    "--shots": Trial("2"),
    "name": Trial("rte"),
    "file": Trial("other-grid.toml"),
    # What scores it
    "--run": Trial("other-run", refusal="a run"),
    "--task": Trial("other.toml", file="columns.csv", refusal="a task"),
    "--labels": Trial("positive,negative,okay"),
    "--model": Trial("other-model"),
    "--embedding-model": Trial("other-model"),
    "--fast": Trial(against="--embedding-model encoder", given="--model ~ --embedding-model ~"),
    "--distil": Trial(against="--no-distil", file="many.csv", shows_in="passes"),
    "--thorough": Trial(given="--model ~ --embedding-model ~", shows_in="passes"),
    "--int8": Trial(),
    "--pattern": Trial("1", refusal="no ..pvps"),
    "--calibrate": Trial(against="--no-calibrate", refusal="calibration"),
    "--max-length": Trial("9"),
    "--input-form": Trial("instruction", needs="--model t5", refusal="instruction"),
    "--precision": Trial("bf16", against="--precision fp32", shows_in="passes"),
    "--revision": Trial("v1"),
    "--quantization": Trial("nf4", refusal="nf4"),
    "--device-map": Trial("auto", shows_in="log"),
    "--max-memory": Trial("cpu=150KB", needs="--device-map auto", shows_in="log", refusal="device.map"),
    "--device": Trial("cuda:99"),
    "--batch-size": Trial("1", shows_in="passes"),
    "--model-parallel-size": Trial("2", refusal="launcher"),
    "--deepspeed-config": Trial("deepspeed.json", refusal="launcher"),
    "--rank-timeout": Trial("5"),
    # What comes out
    "--out": Trial("out/other.csv", shows_in="files"),
    "explain --out": Trial("out/rows.html", shows_in="files"),
    "search --out": Trial("out/other.toml", shows_in="files"),
    "--overwrite": Trial(before=""),
    "predict --overwrite": Trial(needs="--out out/rows.csv", before=""),
    "suggest --overwrite": Trial(needs="--out out/rows.csv", before=""),
    "evaluate --overwrite": Trial(needs="--confusion out/matrix.svg", before=""),
    "explain --overwrite": Trial(needs="--out out/rows.html", before=""),
    "train --overwrite": Trial(before="--train other.csv"),
    "experiment --overwrite": Trial(given="--out out", before="--out out", edits="out/results.md"),
    "--submission": Trial("glue", refusal="submission|leaderboard"),
    "--min-confidence": Trial("1", against="--min-confidence 0", needs="--abstain"),
    "evaluate --min-confidence": Trial("1", against="--min-confidence 0"),
    "--min-fit": Trial("1", needs="--abstain"),
    "evaluate --min-fit": Trial("1"),
    "--abstain": Trial(),
    "--json": Trial(),
    "--probabilities": Trial(needs="--out out/rows.csv"),
    "--ordered": Trial(
        file="stars.csv",
        given="--labels 1,2,3,4 --describe=1=bad --describe=2=okay --describe=3=good --describe=4=great",
    ),
    "--confusion": Trial("out/matrix.svg", shows_in="files"),
    "--mistakes": Trial("0", file="other.csv"),
    "--count": Trial("2"),
    "--sample": Trial("2"),
    "suggest --seed": Trial("1", given="--sample 2"),
    "--rows": Trial("1"),
    "search --method": Trial("lm-bff"),
    "--patterns": Trial(against="--generator ~ --patterns ~", given="--generator t5"),
    "--generator": Trial("other-t5", against="--generator t5", needs="--patterns"),
    "--dry-run": Trial(),
    "train --dry-run": Trial(refusal="dry run"),
    "--ranks": Trial("2", needs="--dry-run --device-memory 8", refusal="dry.run"),
    "--device-memory": Trial("1", against="--device-memory 8", needs="--dry-run", refusal="dry.run"),
    "--shard": Trial("2/2"),
    "--merge": Trial(given="--run adapted", shows_in="files", refusal="merge"),
    "--keep-weights": Trial(shows_in="files"),
    # Methods
    "--method": Trial("supervised", against="--method finetune", refusal="the method"),
    "--demonstrations": Trial("2"),
    "--repetitions": Trial("2"),
    "--weighting": Trial("uniform", given="--max-length 9"),  # at which the two patterns differ in accuracy
    "--alpha": Trial("0.5"),
    "--temperature": Trial("9"),
    "--student": Trial("head"),
    "--student-steps": Trial("3"),
    "--student-lr": Trial("0.1"),
    "--generations": Trial("2", given="--generations ~"),
    "--growth": Trial("1.2"),
    "--teacher-share": Trial("1", given="--repetitions 2 --growth 1.3"),
    "--mask-ratio": Trial("0.9"),
    # Training
    "--micro-batch-size": Trial("1", shows_in="passes"),
    "--steps": Trial("3"),
    "--epochs": Trial("1", against="--epochs 0.5", given="--steps ~"),
    "--lr": Trial("0.1"),
    "--warmup": Trial("1"),
    "--weight-decay": Trial("5"),
    "--adam-betas": Trial("0.1 0.2"),
    "--adam-epsilon": Trial("1"),
    "--max-grad-norm": Trial("1e-9"),
    "--peft": Trial("ia3"),
    "train t-few --peft": Trial("lora"),
    "--lora-rank": Trial("2", needs="--peft lora"),
    "--lora-alpha": Trial("99", needs="--peft lora"),
    "--lora-targets": Trial("query", needs="--peft lora"),
    "--lora-dropout": Trial("0.5", needs="--peft lora"),
    "--soft-tokens": Trial("3", needs="--peft p-tuning"),
    "--balance": Trial(against="--no-balance"),
    "--drop-last": Trial(given="--steps 3"),
    "train ipet --drop-last": Trial(given="--student-steps 4"),
    "--checkpoint-activations": Trial(shows_in="passes"),
    "--seed": Trial("1", given="--shots 3"),
    "--log-interval": Trial("1", given="--steps 3", shows_in="log"),
    "--eval-interval": Trial("2", against="--eval-interval 1", needs="--dev dev.csv", shows_in="passes"),
    "--best-metric": Trial("last", against="--best-metric loss", needs="--dev dev.csv", shows_in="kept"),
    "--save-interval": Trial("1", shows_in="files"),
    "--keep-checkpoints": Trial("1", given="--save-interval 1 --steps 3", shows_in="files"),
    "--tensorboard": Trial("out/board", shows_in="files"),
    "--report-to": Trial("mlflow", shows_in="tracked"),
    "--resume": Trial(before="", shows_in="passes"),
}
# These can only be refused in one process on a CPU. The tests of ranks and of CUDA show their effects.
NEEDS_MORE_HARDWARE = {"--device", "--model-parallel-size", "--deepspeed-config", "--rank-timeout"}
NEEDS_MORE_HARDWARE |= {"--revision"}  # and this needs the hub, for which tests/models/test_revisions.py stands in


def write_rows():
    def frame(rows):
        return pandas.DataFrame([(row.fields["text"], row.label) for row in rows], columns=["text", "label"])

    labelled = frame(reviews(13))
    rows = pandas.concat([labelled, frame(reviews(30)[24:]).assign(label=None)], ignore_index=True)
    other = rows.assign(text=[f"one {text} but okay" for text in rows.text[::-1]])
    flipped = rows.label.map({"negative": "positive", "positive": "negative"})
    tables = {
        "rows": rows,
        "other": other.assign(label=flipped),
        "dev": labelled.assign(text=labelled.text + " two", label=flipped),
        "columns": rows.assign(second=other.text, verdict=flipped),
        "notes": pandas.DataFrame({"note": rows.text, "remark": other.text + " and the rain was very wet"}),
        "pairs": pandas.DataFrame({"sentence1": rows.text, "sentence2": other.text, "label": rows.label}),
        "half-done": other.assign(verdict=[None] * 3 + ["positive"] * (len(rows) - 3)),
        "stars": labelled.assign(label=[1 + row % 4 for row in range(len(labelled))]),
        "many": pandas.concat([labelled, pandas.DataFrame({"text": [f"good {number}" for number in range(500)]})]),
        "accents": rows.assign(text=rows.text + " café"),
    }
    for name, table in tables.items():
        table.to_csv(f"{name}.csv", index=False)
    with pandas.ExcelWriter("sheets.xlsx") as book:
        rows.to_excel(book, sheet_name="first", index=False)
        other.to_excel(book, sheet_name="second", index=False)
    first, second = (table.to_csv(index=False) for table in (rows, other))
    Path("stacked.csv").write_text(first + second)
    lines = zip(first.splitlines(), second.replace(",", ";").splitlines(), strict=True)
    Path("separators.csv").write_text("".join(f"{commas},a;b;{semicolons}\n" for commas, semicolons in lines))


@pytest.fixture(scope="module")
def project(tiny, tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("project")), pytest.MonkeyPatch.context() as patch:
        for name, kind in (("model", "roberta"), ("other-model", "bert"), ("encoder", "roberta"), ("t5", "t5")):
            shutil.copytree(tiny(kind), name)
        shutil.copytree(tiny("flan"), "other-t5")
        pooling = {"idx": 1, "name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}
        network = {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}
        Path("encoder/modules.json").write_text(json.dumps([network, pooling]))
        Path("encoder/1_Pooling").mkdir()
        Path("encoder/1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
        for constant in ("SMALL_ENCODER", "STUDENT_ENCODER"):
            patch.setattr(f"flagprompt.methods.auto.candidates.{constant}", str(folder / "other-model"))
        for constant, name in (("LANGUAGE_MODEL", "other-t5"), ("LARGE_LANGUAGE_MODEL", "t5"), ("ENCODER", "encoder")):
            patch.setattr(f"flagprompt.methods.auto.candidates.{constant}", str(folder / name))
        # Typer would build all the commands' flags anew for each of these hundreds of calls.
        patch.setattr(typer.main, "get_command", cache(typer.main.get_command))
        write_rows()
        task = TASK + TASK[TASK.index("[[pvps]]") :].replace("It was", "Overall").replace("terrible", "bad")
        Path("task.toml").write_text(task)
        Path("other.toml").write_text('columns = { text = ["second"] }' + task)
        Path("deepspeed.json").write_text("{}")
        grid = 'models = ["model"]\nmethods = ["zero-shot"]\nseeds = [0]\n'
        grid += '[[tasks]]\ntask = "task.toml"\ntrain = "rows.csv"\nevaluation = "dev.csv"\n'
        Path("grid.toml").write_text(grid)
        Path("other-grid.toml").write_text(grid.replace("task.toml", "other.toml"))
        for words in (
            f"{WAYS['train finetune']} --out finetuned",
            f"{WAYS['train finetune']} --out other-run --seed 1",
            f"{WAYS['train finetune']} --out adapted --peft lora",
            f"{WAYS['train auto']} --out auto",
            f"{WAYS['export']} --out exported",
        ):
            assert observe(spelt(words)).error is None
        gc.freeze()  # PET collects garbage after each model
        yield
        gc.unfreeze()


class Outcome(NamedTuple):
    error: str | None
    results: object = None  # standard output, and what is written
    files: object = None  # the names of what is written
    passes: object = None  # the shape and precision of each batch, each time that it goes through a layer
    kept: object = None  # how often the weights were set aside as the best so far
    log: object = None  # its words, less any figures
    tracked: object = None  # how many figures went to MLflow


def spelt(line):
    """The words of a command. Here a later flag replaces an earlier one, and the value ~ takes it away."""
    head, *flags = line.split(" --")
    by_name = {flag.split()[0].removeprefix("no-"): f"--{flag}" for flag in flags}
    return tuple(shlex.split(" ".join([head, *(flag for flag in by_name.values() if "~" not in flag)])))


@cache
def observe(words, before=None, edits=""):
    shutil.rmtree("out", ignore_errors=True)
    if before is not None:
        run(before)
    if edits:
        Path(edits).write_text("notes")
    passes, kept, tracked, log = [], [], [], logging.StreamHandler(io.StringIO())

    def watch(layer, inputs):
        if isinstance(layer, torch.nn.LayerNorm | torch.nn.Embedding):
            passes.append((inputs[0].shape, torch.is_autocast_enabled("cpu")))

    def remember_best(engine, remember=Engine.remember_best):
        kept.append(True)
        remember(engine)

    def run_graph(session, names, inputs, run=onnxruntime.InferenceSession.run):
        passes.append(inputs["input_ids"].shape)
        return run(session, names, inputs)

    with pytest.MonkeyPatch.context() as patch, torch.nn.modules.module.register_module_forward_pre_hook(watch):
        patch.setattr(onnxruntime.InferenceSession, "run", run_graph)
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('mlflow.db').resolve()}")
        patch.setattr(MLflowTracker, "log", lambda _, figures, step: tracked.extend(figures))
        patch.setattr(Engine, "remember_best", remember_best)
        patch.setattr(logging.getLogger("flagprompt"), "handlers", [log])
        error, printed = run(words)
    if error is not None:
        return Outcome(error)
    files = sorted(Path("out").rglob("*"))
    written = [path.read_bytes() for path in files if path.name in ("task.toml", "rows.csv")]
    if Path("out/run").exists():
        predictor = load_run("out/run", ScoringOptions(precision="fp32"))
        written += predictor.predict([dict.fromkeys(predictor.task.fields, "the film was very very good and the cat")])
    names = sorted(re.sub(r"[0-9a-f]{12,}|tfevents.*", "", str(path)) for path in files)
    logged = re.findall(r"[a-z]+", log.stream.getvalue())
    return Outcome(None, (printed, written), names, passes, len(kept), logged, len(tracked))


def run(words):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as stop:
        main(list(words))
    assert stop.value.code in (0, 1), err.getvalue()
    return err.getvalue() if stop.value.code else None, out.getvalue()


def trial_of(way, flag):
    """The one that names most of the way's words."""
    words = way.split()
    names = [" ".join([*words[:count], flag]) for count in (2, 1, 0)]
    return TRIALS[next((name for name in names if name in TRIALS), flag)]


def verdict(way, flag, with_needs=True):
    """Whether the flag is honoured or refused. Anything else fails."""
    command, *rest = WAYS[way].split()
    trial = trial_of(way, flag)
    rows = f"{'--train' if '--train' in FLAGS[command] else '--data'} {trial.file}" if trial.file else ""
    base = f"{WAYS[way]} {rows} {trial.given} {trial.needs * with_needs}"
    before = None if trial.before is None else spelt(f"{base} {trial.before}")
    if flag.startswith("--"):
        tried = observe(spelt(f"{base} {flag} {trial.value}"), before, trial.edits)
    else:
        tried = observe((command, trial.value, *rest[1:]))
    if tried.error is not None:
        name = flag.strip("-").replace("-", "[-_ ]")
        if re.search(f"{name}|{trial.refusal or name}", tried.error):
            return "refused"
        # The circumstances themselves may not go with this way of running the command.
        assert trial.given or trial.needs, tried.error
        tried = observe(spelt(f"{WAYS[way]} {flag} {trial.value}"))
        assert re.search(name, tried.error or ""), tried.error
        return "refused"
    plain = observe(spelt(f"{base} {trial.against}"), before, trial.edits)
    assert getattr(tried, trial.shows_in) != getattr(plain, trial.shows_in), "it was accepted, and changed nothing"
    return "honoured"


def case(way, *flag):
    return pytest.param(way, *flag, marks=[pytest.mark.slow] * (way in SLOW_WAYS), id=" ".join([way, *flag]))


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(("way", "flag"), [case(way, flag) for way in WAYS for flag in FLAGS[way.split()[0]]])
def test_an_option_is_honoured_or_refused(way, flag):
    verdict(way, flag)
    if trial_of(way, flag).needs:
        verdict(way, flag, with_needs=False)


@pytest.mark.usefixtures("project")
# These two need a hub or a port. tests/predictors/test_sharing.py and tests/serving try each of their flags.
@pytest.mark.parametrize("command", [name for name in COMMANDS if name not in ("push", "serve")])
def test_each_option_is_honoured_in_some_way_of_running_its_command(command):
    ways = sorted((way for way in WAYS if way.split()[0] == command), key=SLOW_WAYS.__contains__)
    idle = [flag for flag in FLAGS[command] if not any(verdict(way, flag) == "honoured" for way in ways)]
    assert set(idle) - NEEDS_MORE_HARDWARE == set()


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("way", [case(way) for way in WAYS])
def test_with_no_option_changed_nothing_differs(way):
    """Or else any option would seem to have an effect."""
    first, second = observe(spelt(WAYS[way]), None, ""), observe.__wrapped__(spelt(WAYS[way]))
    assert (first.error, first) == (None, second)


def test_every_method_is_walked():
    assert {f"train {method}" for method in METHODS} <= WAYS.keys()


@pytest.mark.parametrize("command", COMMANDS)
def test_a_flag_that_takes_one_value_is_refused_twice(cli, command):
    for name, flag in FLAGS[command].items():
        if name.startswith("--") and not flag.multiple:
            values = [] if flag.is_flag else ["1"] * flag.nargs
            error = cli(command, name, *values, [name, *flag.secondary_opts][-1], *values, fails=True).err
            assert re.search(f"{name}.* is given 2 times", error)
