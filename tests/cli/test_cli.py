import csv
import json
import re
import subprocess
import sys

import pytest
import transformers
from python_calamine import CalamineWorkbook

from flagprompt import ClozeModel, builtin_tasks, load_task
from samples import OFFICIAL, TASK, as_csv, reviews
from table_files import workbook

BRIEFLY = ["--method", "finetune", "--steps", 2]


@pytest.fixture
def zero_shot(tiny, write):
    return ["--task", write("task.toml", TASK), "--model", tiny("roberta")]


@pytest.fixture
def run(cli, zero_shot, write, tmp_path):
    rows = write("train.csv", as_csv(reviews()))
    cli("train", *zero_shot, "--train", rows, "--out", tmp_path / "run", *BRIEFLY)
    return tmp_path / "run"


def without_labels(name, suffix, content):
    if suffix.startswith("json"):
        content = re.sub(r', "answers": \[\{"text": "[^]]*\]' if name == "record" else "$^", "", content)
        return re.sub(r'"label": [^,}]+', '"other": 0', content)
    if name == "cola":
        return "index\tsentence\n0\tThe cat sat.\n1\tSat cat the.\n"
    if name == "agnews":
        return "text\nCup final\nNew chip\n"
    return re.sub(rf"\b{load_task(name).label}\b", "other", content, count=1)


@pytest.mark.parametrize("method", ["finetune", "supervised"])
@pytest.mark.parametrize("name", builtin_tasks())
def test_every_task_trains_evaluates_and_predicts(cli, tiny, write, tmp_path, name, method):
    task, (suffix, content), run = load_task(name), OFFICIAL[name], tmp_path / "run"
    rows = write(f"train.{suffix}", content)
    common = ["--task", name, "--model", tiny("roberta"), "--method", method, "--steps", 2]
    trained = cli("train", *common, "--train", rows, "--dev", rows, "--out", run)
    evaluation = json.loads(cli("evaluate", "--run", run, "--data", rows, "--json").out)
    assert list(evaluation["metrics"]) == list(task.metrics)
    assert trained.out == "".join(f"dev {key}: {value:.4f}\n" for key, value in evaluation["metrics"].items())

    test = write(f"test.{suffix}", without_labels(name, suffix, content))
    predictions = [json.loads(line) for line in cli("predict", "--run", run, "--data", test).out.splitlines()]
    assert len(predictions) == evaluation["examples"] == evaluation["trained_on"]
    assert all(each["label"] in task.labels for each in predictions if task.labels)
    assert "no labels" in cli("evaluate", "--run", run, "--data", test, fails=True).err


@pytest.mark.parametrize("model", ["roberta", "gpt2", "chat"])
@pytest.mark.parametrize("name", builtin_tasks())
def test_every_pvp_scores(cli, tiny, write, name, model):
    rows = write(f"rows.{OFFICIAL[name][0]}", OFFICIAL[name][1])
    result = json.loads(cli("evaluate", "--task", name, "--model", tiny(model), "--data", rows, "--json").out)
    assert result["examples"] == len(load_task(name).read(rows))
    assert result["loss"] > 0


@pytest.fixture(scope="module")
def small_roberta(tmp_path_factory):
    """Random weights under RoBERTa's real tokenizer, in which real rows have their real lengths."""
    folder, real = tmp_path_factory.mktemp("small"), ClozeModel.from_pretrained("FacebookAI/roberta-base")
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1, "intermediate_size": 8}
    config = transformers.AutoConfig.from_pretrained(real.source.folder, **sizes)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    real.tokenizer.vocabulary.save(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", builtin_tasks())
def test_every_task_runs_on_its_real_files(cli, data, small_roberta, tmp_path, name):
    folders = [folder for folder in data.glob("*/*") if folder.name.lower().replace("-", "") == name]
    files = sorted(
        file for folder in folders for file in folder.iterdir() if not file.name.startswith(("label", "unl"))
    )
    train = next((file for file in files if file.name.startswith("train")), files[0])
    cli("train", "--task", name, "--model", small_roberta, "--train", train, *BRIEFLY, "--out", tmp_path)
    for file in (file for file in files if not file.name.startswith("train")):
        rows = load_task(name).read(file)
        if rows[0].label is None:
            assert len(cli("predict", "--run", tmp_path, "--data", file).out.splitlines()) == len(rows)
        else:
            assert json.loads(cli("evaluate", "--run", tmp_path, "--data", file, "--json").out)["examples"] == len(rows)


def test_predict_prints_json_lines_in_order(cli, run, write):
    def predict(*texts):
        result = cli("predict", "--run", run, "--data", write("a.csv", "\n".join(["text", *texts])))
        return [json.loads(line) for line in result.out.splitlines()]

    short, long = predict("good", "the film was very very bad")
    assert list(short) == ["label", "probabilities"]
    assert short["label"] == max(short["probabilities"], key=short["probabilities"].get)
    assert predict("the film was very very bad")[0]["probabilities"] == pytest.approx(long["probabilities"], abs=0.01)


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_predictions_stand_beside_the_input_and_formulas_stay_text(cli, run, write, tmp_path, suffix):
    texts = ["=1+1", "+cmd", "-x", "@sum", "café"]
    source = write("in.csv", "id,text,prediction\n" + "".join(f"007,{text},old\n" for text in texts))
    out = tmp_path / f"out.{suffix}"
    assert cli("predict", "--run", run, "--data", source, "--out", out).out == ""
    if suffix == "csv":
        header, *rows = csv.reader(out.read_text(encoding="utf-8-sig").splitlines())
        texts = [f"'{text}" for text in texts[:4]] + texts[4:]
    else:
        header, *rows = CalamineWorkbook.from_path(out).get_sheet_by_index(0, load_merged_cells=False).to_python()
    assert header == ["id", "text", "prediction", "new_prediction", "probability", "doubt"]
    assert [row[:3] for row in rows] == [["007", text, "old"] for text in texts]
    assert {row[3] for row in rows} <= {"negative", "positive"}


def test_evaluate_counts_unlabeled_and_trained_rows(cli, run, write):
    rows = write("a.csv", as_csv(reviews(2)) + "new,positive\nblank,\n")
    result = cli("evaluate", "--run", run, "--data", rows)
    assert result.out.startswith("examples: 3\naccuracy: ")
    assert "left out 1 row with no label" in result.err
    assert "trained on 2 of these 3 rows" in result.err


def test_every_file_of_a_repeated_flag_is_read(cli, zero_shot, write, tmp_path):
    rows = reviews(24)
    first, second, both = (
        write(f"{name}.csv", as_csv(part)) for name, part in (("a", rows[:3]), ("b", rows[3:8]), ("both", rows[:8]))
    )
    other = write("other.csv", as_csv(rows[12:]))

    def run(*words, out):
        printed = cli(*words, "--out", tmp_path / out, "--overwrite").out
        return (
            printed if out == "found.toml" else printed + cli("predict", "--run", tmp_path / out, "--data", other).out
        )

    train, search = ["train", *zero_shot, *BRIEFLY], ["search", *zero_shot[2:], "--count", 3]
    for words, flag, out in [
        (train, "--train", "run"),
        ([*train, "--train", other], "--dev", "run"),
        ([*train, "--train", other, "--calibrate"], "--unlabeled", "run"),
        (search, "--train", "found.toml"),
    ]:
        assert run(*words, flag, first, flag, second, out=out) == run(*words, flag, both, out=out)
        assert run(*words, flag, both, out=out) != run(*words, flag, second, out=out)
    predict = ["predict", *zero_shot, "--data", other, "--unlabeled"]
    assert cli(*predict, first, "--unlabeled", second).out == cli(*predict, both).out != cli(*predict, second).out
    assert "must be another file" in cli(*predict, other, "--unlabeled", first, fails=True).err


def test_a_blank_text_is_a_miss(cli, run, write):
    rows = write("a.csv", as_csv(reviews(4)) + " ,positive\n")
    whole, blank = (
        json.loads(cli("evaluate", "--run", run, "--data", data, "--json").out)
        for data in (write("b.csv", as_csv(reviews(4))), rows)
    )
    assert blank["metrics"]["accuracy"] == pytest.approx(whole["metrics"]["accuracy"] * 4 / 5)
    assert blank["doubts"]["no text"] == {"rows": 1, "right": 0}
    assert blank["confusion"] == whole["confusion"]
    assert blank["calibration_error"] == pytest.approx(whole["calibration_error"], abs=0.01)
    assert "positive, predicted no label" in cli("evaluate", "--run", run, "--data", rows).out


def test_max_length_and_calibration_apply_to_a_run(cli, run, write):
    command = ["evaluate", "--run", run, "--data", write("a.csv", as_csv(reviews())), "--json"]
    plain, short, calibrated = (
        json.loads(cli(*command, *extra).out) for extra in ([], ["--max-length", 8], ["--calibrate"])
    )
    assert (plain["cut"], short["cut"]) == (0, 12)
    assert calibrated["loss"] != plain["loss"]


def test_a_run_is_judged_by_a_sibling_tasks_metrics(cli, tiny, write, tmp_path):
    rte, axb = (write(f"{name}.jsonl", OFFICIAL[name][1]) for name in ("rte", "axb"))
    cli("train", "--task", "rte", "--model", tiny("bert"), "--train", rte, *BRIEFLY, "--out", tmp_path / "run")
    command = ["evaluate", "--run", tmp_path / "run", "--data", axb, "--task"]
    assert "mcc: " in cli(*command, "axb").out
    assert "not those of cb" in cli(*command, "cb", fails=True).err


def test_show(cli, zero_shot, write):
    rows = write(
        "a.csv", "text;label\n\x1b[2J the film was good good good good good good;positive\nbad;\n" + ";\n" * 99
    )
    out = cli("show", *zero_shot, "--data", rows, "--max-length", 14).out
    assert "semicolon-separated" in out
    assert "rows: 2, of which 1 have no label" in out
    assert "cut to fit 14 tokens: 1 of 2 rows" in out
    assert "<s>\\x1b[2J the film was good It was ____ .</s>" in out
    assert "Ġgood ĠIt Ġwas ____ . </s>" in out
    assert "text lost 5 tokens" in out
    assert "negative = Ġterrible, positive = Ġgreat" in out
    assert len(re.findall(r"top words: (?:.+? 0\.\d\d(?:, )?){8}\n", out)) == 2


def test_tasks(cli):
    assert [line.split()[0] for line in cli("tasks").out.splitlines()[1:]] == builtin_tasks()
    assert "pattern 0 (LM-BFF): '{sentence} It was {mask}.'\n  0: terrible\n  1: great" in cli("tasks", "sst2").out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --train missing.csv", "missing.csv: No such file"),
        ("train --train rows.csv --method magic", "unknown method"),
        ("train --train rows.csv --pattern 4", "has patterns 0 to 0, not 4"),
        ("train --train rows.csv --max-length 9999", "above the model's limit"),
        ("train --train rows.csv --dev short.csv", "short.csv: line 2 has 3 of 2 fields"),
        ("train --train rows.csv --method finetune --drop-last --batch-size 99", "drop_last leaves nothing"),
        ("train --train rows.csv --method finetune --unlabeled rows.csv", "add --calibrate"),
        ("train --train rows.csv --method supervised --pattern 0", "no use for --pattern"),
        ("train --train rows.csv --method zero-shot --shots 2 --seed 1", "leave out --seed, --shots"),
        ("train --train rows.csv --steps 1 --steps 2", "--steps is given 2 times"),
        ("train --train rows.csv --describe positive=fine --describe positive=good", "'positive' twice"),
        ("predict --data short.csv", "short.csv: line 2 has 3 of 2 fields"),
        ("evaluate --data short.csv", "short.csv: line 2 has 3 of 2 fields"),
        ("predict --data rows.csv --out rows.csv", "is the input file"),
        ("predict --data rows.csv --out out.pdf", "unknown file type"),
        ("predict --data rows.csv --unlabeled rows.csv", "must be another file"),
        ("predict --data rows.csv --run run", "a run has its own model"),
    ],
)
def test_errors_come_early_and_leave_nothing(
    cli, zero_shot, write, tmp_path, monkeypatch, no_weights, command, message
):
    monkeypatch.chdir(tmp_path)
    write("rows.csv", as_csv(reviews()))
    write("short.csv", as_csv(reviews()).replace(",negative", ",negative,more", 1))
    files = sorted(tmp_path.iterdir())
    result = cli(*command.split(), *zero_shot, *(["--out", "run"] if command.startswith("train") else []), fails=True)
    assert message in result.err
    assert (result.out, sorted(tmp_path.iterdir())) == ("", files)


def imported_by(*arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "flagprompt", *map(str, arguments)],
        capture_output=True,
        text=True,
        check=True,
    )
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


@pytest.mark.parametrize("command", ["--help", "train --help", "tasks"])
def test_quick_commands_import_nothing_heavy(command):
    modules = imported_by(*command.split())
    assert "typer" in modules
    assert modules.isdisjoint({"torch", "transformers", "numpy", "rich"})


def test_predict_does_not_import_the_trainer(run, tmp_path):
    modules = imported_by("predict", "--run", run, "--data", tmp_path / "train.csv")
    assert "flagprompt.predictors" in modules
    assert modules.isdisjoint({"flagprompt.training", "deepspeed"})


def test_one_process_trains_without_deepspeed(zero_shot, write, tmp_path):
    rows = write("train.csv", as_csv(reviews()))
    modules = imported_by("train", *zero_shot, "--train", rows, "--out", tmp_path / "run", *BRIEFLY)
    assert "flagprompt.training" in modules
    assert "deepspeed" not in modules


def test_a_file_option_serves_the_files_that_can_use_it(cli, write, tiny_defaults, tmp_path):
    rows = [(row.fields["text"], row.label) for row in reviews()]
    book = workbook(tmp_path / "a.xlsx", Old=[("text", "label"), *rows[:2]], New=[("text", "label"), *rows[:8]])
    words = [
        "train",
        "--fast",
        "--sheet",
        "New",
        "--dev",
        write("b.csv", as_csv(reviews()[8:])),
        "--out",
        tmp_path / "run",
    ]
    assert "on 8 labelled rows" in cli(*words, "--train", book).out
    assert "no use for --sheet" in cli(*words, "--train", tmp_path / "b.csv", fails=True).err
