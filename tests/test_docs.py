"""The commands and programs in the docs run, with a tiny model in place of the real one."""

import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import msgspec
import pytest

from flagprompt import Task, load_run
from flagprompt.experiments.definition import load_experiment
from launching import deepspeed, started

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language, pages=PAGES):
    return [
        block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    ]


@pytest.mark.parametrize(("page", "evaluations"), [("README.md", 2), ("docs/own-data.md", 1), ("docs/methods.md", 0)])
def test_commands(checkout, cli, page, evaluations):
    lines = [
        line for block in blocks("sh", [ROOT / page]) for line in block.splitlines() if line.startswith("flagprompt")
    ]
    outputs = [cli(*shlex.split(line)[1:]).out for line in lines]
    assert sum("\naccuracy: " in output for output in outputs) == evaluations
    assert len(outputs) > 2


@pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed runs on Linux")
def test_the_readmes_launcher_job(checkout, tiny):
    [line] = [block for block in blocks("sh", [ROOT / "README.md"]) if block.startswith("deepspeed --num_gpus 2 ")]
    words = [*deepspeed(2), *shlex.split(line.replace("\\\n", " "))[3:], "--model", tiny("roberta"), "--steps", 2]
    shutil.copy(ROOT / "deepspeed.json", checkout)
    with started(words, checkout / "log") as job:
        assert job.wait() == 0, job.output
    assert load_run("sharded").training["hardware"].startswith("2 x cpu")


def test_the_demos_commands(checkout, cli):
    recipe = re.search(r"^demo:.*\n((?:\t.*\n)+)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1]
    outputs = [cli(*shlex.split(line)[1:]).out for line in recipe.replace("\\\n", " ").splitlines()]
    assert outputs[-1].startswith("examples: 32\naccuracy: ")


@pytest.mark.parametrize("program", blocks("python"), ids=range(len(blocks("python"))))
def test_programs(checkout, capsys, program):
    exec(program, {})
    assert re.search(r"0\.\d+", capsys.readouterr().out)


def test_task_files():
    [task], [experiment] = (
        map(tomllib.loads, blocks("toml", [ROOT / f"docs/{page}.md"])) for page in ("tasks", "experiments")
    )
    assert len(msgspec.convert({"name": "x", **task}, Task).pvps) == 1
    assert len(load_experiment(experiment)[0].method_entries) == 4


def test_links_lead_somewhere():
    links = [
        page.parent / link for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    ]
    assert len(links) > 5
    assert [link for link in links if not link.exists()] == []
