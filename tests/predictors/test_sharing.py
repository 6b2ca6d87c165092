"""Runs are pushed to a stand-in for the hub, and loaded from it by name."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from flagprompt import (
    PVP,
    ClozeClassifier,
    FlagpromptError,
    PromptOptions,
    ScoringOptions,
    Task,
    export_onnx,
    fit,
    load_run,
    push_to_hub,
    zero_shot,
)
from flagprompt.predictors.runs.manifest import read_manifest
from flagprompt.predictors.sharing.contents import own_files
from local_hub import local_hub
from samples import TEXTS, as_csv, reviews, sentiment, topical

EXACT, UNCALIBRATED = ScoringOptions(precision="fp32"), PromptOptions(calibrate=False)
STORED, REPO = Path(__file__).parents[1] / "stored", "acme/reviews"


@pytest.fixture(autouse=True)
def hub(tmp_path_factory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with local_hub(tmp_path_factory.mktemp("home")) as server:
        yield server


@pytest.fixture
def run():
    return shutil.copytree(STORED / "format-2/auto", "auto")


@pytest.fixture
def hub_model(hub, tiny):
    hub.add("acme/bert", {path.name: path.read_bytes() for path in tiny("bert").iterdir()}, private=False)
    return "acme/bert"


def assert_same(run, other=REPO):
    assert load_run(other, EXACT).predict(TEXTS) == load_run(run, EXACT).predict(TEXTS)


def assert_no_paths(hub, tmp_path_factory, *others):
    for place in (tmp_path_factory.getbasetemp(), STORED.parents[1], "site-packages", *others):
        assert [name for name, file in hub.repositories[REPO].files.items() if str(place).encode() in file] == []


@pytest.mark.parametrize(
    "run", [path.with_suffix("") for path in sorted(STORED.glob("*/*.jsonl"))], ids=lambda p: "/".join(p.parts[-2:])
)
def test_each_stored_run_predicts_the_same_from_the_hub(run):
    push_to_hub(run, REPO)
    assert_same(run)


def test_the_commands(cli, hub, run, write):
    pushed = cli("push", "--run", run, "--repo", REPO)
    assert pushed.out == f"{hub.address}/{REPO}\n"
    assert hub.repositories[REPO].private
    data = ["--data", write("rows.csv", as_csv(reviews() + reviews(20)[12:]).replace("one was bad,negative", "bad,"))]
    for command in ("predict", "evaluate", "suggest"):
        assert cli(command, "--run", REPO, *data).out == cli(command, "--run", run, *data).out
    cli("predict", "--run", REPO, *data, "--out", "answers.csv")
    cli("push", "--run", REPO, "--repo", "acme/open", "--public")
    assert not hub.repositories["acme/open"].private


def test_it_says_what_the_run_holds_before_anything_is_sent(cli, hub, run, tiny):
    said = cli("push", "--run", run, "--repo", REPO, "--dry-run")
    assert "hashes of 12 rows" in said.err and "embeddings or hidden states of up to 14 rows" in said.err
    assert "full text" not in said.err
    fit(sentiment(), reviews(), method="zero-shot", model=tiny("bert"), demonstrations=2, save_dir="shown")
    said = cli("push", "--run", "shown", "--repo", REPO, "--dry-run", "--public")
    assert "to everyone, in the public" in said.err and "the full text and label of 4 rows" in said.err
    assert (said.out, hub.requests) == ("", [])
    assert "the full text" in cli("push", "--run", "shown", "--repo", "other/reviews", fails=True).err
    push_to_hub("shown", REPO)
    assert_same("shown")
    card = hub.repositories[REPO].files["README.md"].decode()
    assert "full text and label of 4 rows" in card
    assert not any(row.fields["text"] in card for row in reviews())


def test_only_the_runs_own_files_are_sent_and_fetched(hub, run):
    own = {path.relative_to(run).as_posix() for path in Path(run).rglob("*") if path.is_file()}
    model = next(Path(run).glob("model-*")).name
    beside = ("train.csv", "README.md", "checkpoints/step-00000001/x", "model-202401011200/x")
    for name in (*beside, f"{model}/.notes", f"{model}/README.md"):
        Path(run, name).parent.mkdir(parents=True, exist_ok=True)
        Path(run, name).write_text("a secret")
    push_to_hub(run, REPO)
    files = hub.repositories[REPO].files
    assert files.keys() == own | {"README.md", ".gitattributes"}
    assert not any(b"a secret" in file for file in files.values())
    hub.repositories[REPO].commit(files | {"large.bin": b"0"})
    assert_same(run)
    assert not any("large.bin" in request for request in hub.requests)


def test_a_classifier_is_pushed_without_local_paths(hub, tiny, tmp_path_factory):
    texts, labels = [row.fields["text"] for row in reviews()], ["/home/help", "~/billing"] * 6
    classifier = ClozeClassifier(model=str(tiny("roberta")), embedding_model=str(tiny("bert")), precision="fp32")
    classifier.fit(texts, labels).push_to_hub(REPO)
    assert_no_paths(hub, tmp_path_factory)
    loaded = ClozeClassifier.load(REPO, precision="fp32")
    assert loaded.predict(TEXTS).tolist() == classifier.predict(TEXTS).tolist()
    assert loaded.predict_proba(TEXTS) == pytest.approx(classifier.predict_proba(TEXTS), abs=1e-6)
    assert classifier.predictor_.predict(TEXTS)  # it doesn't read from the temporary copy


def test_a_predictor_that_was_trained_in_memory_outlives_its_push(tiny):
    predictor = fit(sentiment(), reviews(), method="finetune", model=tiny("bert"), steps=2, precision="fp32")
    predictor.push_to_hub(REPO)
    predictor.save("later")
    assert_same("later")
    assert load_run(REPO, EXACT).predict(TEXTS) == predictor.predict(TEXTS)


@pytest.mark.slow
def test_an_export(hub, hub_model, tmp_path_factory):
    export_onnx(zero_shot(sentiment(), hub_model, UNCALIBRATED), "exported")
    push_to_hub("exported", REPO)
    assert_same("exported")
    assert_no_paths(hub, tmp_path_factory)
    assert b"onnxruntime==" in hub.repositories[REPO].files["requirements-flagprompt.txt"]
    zero_shot(sentiment(), hub_model, UNCALIBRATED).push_to_hub(REPO, overwrite=True)
    assert hub.repositories[REPO].files.keys() == {".gitattributes", "README.md", "flagprompt.json"}
    assert b"base_model:\n- acme/bert\n" in hub.repositories[REPO].files["README.md"]
    assert load_run(REPO).predict(TEXTS)


def test_no_folder_of_the_training_files_or_the_models_is_sent(cli, hub, tiny, tmp_path, tmp_path_factory):
    rows = topical(60)
    rows[3] = replace(rows[3], label=rows[4].label)
    model = shutil.copytree(tiny("distilbert"), "secret/models/encoder")
    files = [tmp_path / "secret/may/rows.csv", Path("secret/june/rows.csv"), Path("secret/late, new rows.csv")]
    for index, file in enumerate(files):
        file.parent.mkdir(exist_ok=True)
        file.write_text(as_csv(rows[20 * index :][:20]))
    cli("train", *(f"--train={file}" for file in files), "--embedding-model", model, "--out", "run")
    said = cli("push", "--run", "run", "--repo", REPO).err
    assert "line numbers and labels of training rows" in said and "of 1 row that may be mislabelled" in said
    assert_no_paths(hub, tmp_path_factory, "secret/")
    found = [json.loads(cli("explain", "--run", REPO, "--data", file, "--rows", 1, "--json").out) for file in files]
    places = [f"{name}, line 2" for name in ("may/rows.csv", "june/rows.csv", "late, new rows.csv")]
    assert [each["neighbours"][0]["place"] for each in found] == places
    assert found[0]["opinions"][0]["model"] == ".../encoder"


@pytest.mark.parametrize(
    ("name", "sent"),
    [
        *(
            (path, ".../bert")
            for path in ("/a/bert", "~/bert", "./bert", "../bert", "a/b/bert", "a/bert/", "C:\\a\\bert")
        ),
        *((name, name) for name in ("bert", "acme/bert", "acme/bert@refs/pr/1")),
    ],
)
def test_a_models_path_is_shortened_and_a_hub_name_is_not(run, name, sent):
    path = Path(run, "flagprompt.json")
    path.write_text(path.read_text().replace('"name": "model"', f'"name": {json.dumps(name)}'))
    manifest = own_files(Path(run), read_manifest(Path(run)))["flagprompt.json"]
    assert json.loads(manifest)["models"][0]["name"] == sent


@pytest.mark.slow
def test_an_adapter_in_nf4(hub, hub_model, tmp_path_factory):
    settings = {"method": "finetune", "peft": "lora", "quantization": "nf4", "steps": 2, "lr": 0.1}
    fit(sentiment(), reviews(), model=hub_model, save_dir="run", **settings)
    push_to_hub("run", REPO)
    assert_same("run")
    assert_no_paths(hub, tmp_path_factory)
    assert b"in nf4, which needs the extra" in hub.repositories[REPO].files["README.md"]


def test_an_adapter_needs_its_model_on_the_hub(hub, hub_model, tiny, tmp_path_factory):
    for name, model in (("local", tiny("bert")), ("named", hub_model)):
        fit(sentiment(), reviews(), method="finetune", model=model, peft="lora", steps=2, lr=0.1, save_dir=name)
    with pytest.raises(
        FlagpromptError, match=r"local: its adapter needs .* on this machine and not in the run.* --merge"
    ):
        push_to_hub("local", REPO)
    assert REPO not in hub.repositories
    push_to_hub("named", REPO)
    assert_same("named")
    assert_no_paths(hub, tmp_path_factory)


def test_a_users_words_stay_text_in_the_card(hub, tiny):
    labels = (
        "<script>alert(1)</script>",
        "`` [a](http://a.example) `",
        "x\n\n# y\n---\n![i](i.png)",
        "$x$ *y* www.z.com",
    )
    pvp = PVP("<b>{text}</b>\n```\n{mask}", dict(zip(labels, ("good", "bad", "okay", "great"), strict=True)))
    task = Task(name="a: b\n---", description="<img src=x>", fields=("text",), labels=labels, pvps=(pvp,))
    zero_shot(task, tiny("bert"), UNCALIBRATED).push_to_hub(REPO)
    _, metadata, body = hub.repositories[REPO].files["README.md"].decode().split("---\n")
    assert "pipeline_tag: text-classification" in metadata
    blocks = MarkdownIt().parse(body)
    spans = [span for block in blocks for span in block.children or []]
    assert {span.type for span in spans} == {"text", "code_inline"}
    assert sum(block.type == "heading_open" for block in blocks) == 6
    shown = {span.content for span in spans if span.type == "code_inline"}
    assert shown >= {text.replace("\n", "\\n") for text in (*labels, pvp.pattern, task.name, task.description)}


def test_a_second_push_replaces_the_run_and_nothing_else(cli, hub, run):
    push_to_hub(run, REPO)
    assert_same(run)
    repository, other = hub.repositories[REPO], STORED / "format-2/finetune"
    first, kept = repository.head, {"LICENSE": b"MIT", "model-202401011200/notes.txt": b"mine"}
    repository.commit(repository.files | kept)
    assert "already has README.md, flagprompt.json" in cli("push", "--run", other, "--repo", REPO, fails=True).err
    cli("push", "--run", other, "--repo", REPO, "--overwrite")
    own = {path.relative_to(other).as_posix() for path in other.rglob("*") if path.is_file()}
    assert repository.files.keys() == own | kept.keys() | {"README.md", ".gitattributes"}
    assert_same(other)
    assert_same(run, f"{REPO}@{first}")


def test_of_two_pushes_at_once_one_fails(hub, run):
    repository = hub.add(REPO)
    hub.before_commit = lambda: repository.commit({"theirs": b""})
    with pytest.raises(FlagpromptError, match="A commit has happened since"):
        push_to_hub(run, REPO)
    assert repository.files == {"theirs": b""}


@pytest.mark.parametrize(("private", "cause"), [(False, "exists and is public"), (True, "exists and is private")])
def test_an_existing_repository_must_be_as_private_as_was_asked(hub, run, private, cause):
    repository = hub.add(REPO, private=private)
    with pytest.raises(FlagpromptError, match=cause):
        push_to_hub(run, REPO, private=not private, overwrite=True)
    assert (len(repository.commits), repository.private, hub.large_files) == (1, private, {})


def test_a_push_that_cannot_work_says_why(cli, hub, run, monkeypatch):
    def error(repo=REPO):
        return cli("push", "--run", run, "--repo", repo, fails=True).err

    assert "is OWNER/NAME" in error("reviews")
    assert "rights to create" in error("other/reviews")
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    assert "Invalid credentials" in error() and "hf auth login" in error()
    shutil.rmtree(model := next(Path(run).glob("model-*")))
    assert f"its {model.name} is missing" in error()
    monkeypatch.delenv("HF_TOKEN")
    assert "needs an account" in error()
    assert hub.repositories == {}


@pytest.mark.parametrize(
    "name",
    ["work/demo", "./acme/reviews", "acme/reviews/", "a/b/c", "demo", "runs/demo", "trail/first", "Trial/first"],
)
def test_what_could_be_a_mistyped_path_is_never_fetched(cli, hub, write, name):
    Path("work").mkdir()
    Path("trial/first").mkdir(parents=True)
    data = write("rows.csv", as_csv(reviews()))
    for words in (["predict", "--data", data], ["suggest", "--data", data], ["export", "--out", "x"], ["serve"]):
        assert "there is no such folder" in cli(*words, "--run", name, fails=True).err
    for given in (name, Path(REPO)):
        with pytest.raises(FlagpromptError, match="there is no such folder"):
            load_run(given)
    assert hub.requests == []


def test_a_folder_wins_over_a_hub_name_unless_the_hub_is_named(run):
    push_to_hub(run, REPO)
    shutil.copytree(STORED / "format-2/finetune", REPO)
    assert_same(STORED / "format-2/finetune", REPO)
    assert_same(run, f"hf://{REPO}")


def test_a_name_that_cannot_be_loaded_says_why(hub, hub_model, run, monkeypatch):
    push_to_hub(run, REPO)
    causes = {hub_model: "it has no flagprompt.json", f"{REPO}@v9": "no such revision", "hf://x": "hf://OWNER/NAME"}
    for name, cause in causes.items():
        with pytest.raises(FlagpromptError, match=cause):
            load_run(name)
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(FlagpromptError, match=r"no such folder, and the hub shows no such run.* if it is private"):
        load_run(REPO)


def test_a_run_that_was_loaded_once_loads_without_the_hub(hub, run):
    push_to_hub(run, REPO)
    load_run(REPO)
    hub.shutdown()
    hub.server_close()
    assert_same(run)


def test_a_manifest_from_the_hub_cannot_name_files_outside_its_run(hub, run):
    manifest = json.loads(Path(run, "flagprompt.json").read_text())
    manifest["models"][0]["folder"] = "../other"
    hub.add(REPO, {"flagprompt.json": json.dumps(manifest).encode()})
    with pytest.raises(FlagpromptError, match="damaged"):
        load_run(REPO)
