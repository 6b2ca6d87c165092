"""The commands and programs in the docs run, with a tiny model in place of the real one. What the docs name exists."""

import json
import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import msgspec
import pytest

from flagprompt import Task, fit, load_run, load_task
from flagprompt.experiments.definition import load_experiment
from launching import deepspeed, started

ROOT = Path(__file__).parents[1]
README, WALKTHROUGH = ROOT / "README.md", ROOT / "docs/walkthrough.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
SOURCE_FOLDERS = ("flagprompt", "tests", "tools", "examples", "benchmarks", "docs", ".ci")


def all_blocks(page):
    """The page's fenced blocks in order, each as its language and its text."""
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def blocks(language, pages=PAGES):
    return [block for page in pages for kind, block in all_blocks(page) if kind == language]


def commands(block, program="flagprompt"):
    """The arguments of each line that starts the program."""
    lines = block.replace("\\\n", " ").splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith(f"{program} ")]


def without(arguments, *flags):
    return [word for before, word in zip(["", *arguments], arguments, strict=False) if not {before, word} & {*flags}]


@pytest.mark.parametrize(
    ("pages", "evaluations"),
    [
        ("README.md", 2),
        ("docs/own-data.md docs/explain.md docs/export.md", 1),  # the last two use the first one's run
        ("docs/methods.md", 0),
        ("docs/pet.md", 0),
        ("docs/large-models.md", 2),
    ],
)
def test_commands(checkout, cli, pages, evaluations):
    scripts = blocks("sh", [ROOT / page for page in pages.split()])
    outputs = [cli(*arguments).out for script in scripts for arguments in commands(script)]
    assert sum("\naccuracy: " in output for output in outputs) == evaluations
    assert len(outputs) > 2


@pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed runs on Linux")
def test_the_walkthrough_and_the_readmes_launcher_job(checkout, cli, tiny):
    # A grid and a launched job find their models by themselves, so the tiny one goes in the page's text.
    namespace, outputs, jobs = {}, [], []
    shutil.copy(ROOT / "deepspeed.json", checkout)
    for language, block in all_blocks(WALKTHROUGH):
        block = block.replace("distilbert/distilroberta-base", str(tiny("roberta")))
        if language == "python":
            exec(block, namespace)
        elif language == "toml":
            Path("grid.toml").write_text(block, "utf-8")
        elif language == "sh":
            outputs += [cli(*arguments).out for arguments in commands(block)]
            for arguments in commands(block, "deepspeed"):
                jobs.append(arguments)
                with started([*deepspeed(2), *without(arguments, "--num_gpus")], checkout / "log") as job:
                    assert job.wait() == 0, job.output

    assert load_run("tickets-tuned").training["kept_step"] == 20
    assert [cell["status"] for cell in json.loads(Path("grid-results/results.json").read_text())] == ["done"] * 8
    assert load_run("tickets-sharded").training["hardware"].startswith("2 x cpu")
    assert outputs[-1].startswith("examples: 32\naccuracy: ")

    # A launch is slow, so this one stands for the README's: the same command, with the same task from another file.
    [launched], [readmes] = jobs, commands("".join(blocks("sh", [README])), "deepspeed")
    assert without(launched, "--task", "--out", "--model", "--steps") == without(readmes, "--task", "--out")
    assert load_task("tickets.toml") == namespace["task"] == load_task(readmes[readmes.index("--task") + 1])


def test_the_demos_commands(checkout, cli):
    recipe = re.search(r"^demo:.*\n((?:\t.*\n)+)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1]
    outputs = [cli(*shlex.split(line)[1:]).out for line in recipe.replace("\\\n", " ").splitlines()]
    assert outputs[-1].startswith("examples: 32\naccuracy: ")


PROGRAMS = {
    f"{page.stem}-{number}": program
    for page in PAGES
    for number, program in enumerate(blocks("python", [page]))
    if page != WALKTHROUGH
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_programs(checkout, capsys, program):
    exec(program, {})
    assert re.search(r"0\.\d+", capsys.readouterr().out)


def test_the_row_that_the_docs_trace_has_these_tokens_and_probabilities():
    task = load_task(ROOT / "examples/tickets/task.toml")
    row = task.read(ROOT / "examples/tickets/train.csv")[0]
    [scorer] = fit(task, [], method="zero-shot", pattern=0, precision="fp32").parts
    [record], [prediction] = scorer.strategy.encode([row]), scorer.predict([row])
    ids = [*record.before, scorer.model.tokenizer.get_command("MASK").id, *record.after]
    shares = {label: f"{share:.2f}" for label, share in prediction.probabilities.items()}

    trace = (ROOT / "docs/architecture.md").read_text("utf-8")
    assert f"input_ids  {' '.join(map(str, ids))}\n" in trace
    assert f"Probability | {' | '.join(shares.values())} |" in trace
    assert all(
        f"{word} {shares[label]}" in README.read_text("utf-8") for label, word in task.pvps[0].verbalizer.items()
    )


def test_task_files():
    [task], experiments = (
        map(tomllib.loads, blocks("toml", [ROOT / f"docs/{page}.md"])) for page in ("tasks", "experiments")
    )
    assert len(msgspec.convert({"name": "x", **task}, Task).pvps) == 1
    assert [len(load_experiment(each)[0].method_entries) for each in experiments] == [4, 2]


def test_links_lead_somewhere():
    links = [
        page.parent / link for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    ]
    assert len(links) > 5
    assert [link for link in links if not link.exists()] == []


def test_the_index_reaches_every_page():
    linked = re.findall(r"\]\(([\w-]+\.md)", (ROOT / "docs/index.md").read_text("utf-8"))
    assert {page.name for page in ROOT.glob("docs/*.md")} - {*linked} == {"index.md"}


def test_links_to_headings_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    links = [
        (page.name, page.parent / (target or page.name), anchor)
        for page in [*PAGES, ROOT / "CHANGELOG.md"]
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text("utf-8"))
    ]
    assert len(links) > 5
    assert [(name, target.name, anchor) for name, target, anchor in links if anchor not in anchors(target)] == []


def test_the_files_that_the_docs_name_exist():
    """A name counts if it starts with one of the repository's folders or ends in .py. It may be a path's end."""
    known = [f"/{path.relative_to(ROOT).as_posix()}" for top in SOURCE_FOLDERS for path in (ROOT / top).rglob("*")]
    folders = "|".join(map(re.escape, SOURCE_FOLDERS))
    named = {
        (page.name, name.rstrip("./"))
        for page in PAGES
        for name in re.findall(rf"(?<![\w./*-])((?:{folders})/[\w./-]+|[\w/-]+\.py\b)", page.read_text("utf-8"))
        if not re.search(r"[A-Z]{4}", name)  # a placeholder, such as FILE
    }
    assert len(named) > 50
    assert sorted(each for each in named if not any(path.endswith(f"/{each[1]}") for path in known)) == []
