"""The package as users get it: installed outside the checkout, and run from elsewhere."""

import json
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from flagprompt import builtin_tasks
from samples import OFFICIAL

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_on_a_built_in_task(tiny, write, tmp_path, source):
    def run(*words):
        return subprocess.run(words, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    run("git", "clone", "--quiet", ROOT, "clone")
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", "dist", "./clone")
    package = next(tmp_path.glob("dist/*.whl")) if source == "wheel" else f"git+{(tmp_path / 'clone').as_uri()}"
    venv.create(tmp_path / "venv")
    run(sys.executable, "-m", "pip", "--python", "venv/bin/python", "install", "--quiet", "--no-deps", package)
    shutil.rmtree(tmp_path / "clone")
    # The libraries are lent as a bare folder, which leaves out this environment's link to the checkout.
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "libraries.pth").write_text(site.getsitepackages()[0])
    assert run("venv/bin/python", "-c", "import flagprompt; print(flagprompt.__file__)").startswith(str(packages))

    rows, program = write("rows.jsonl", OFFICIAL["rte"][1]), "venv/bin/flagprompt"
    assert set(builtin_tasks()) <= set(run(program, "tasks").split())
    words = ["--task", "rte", "--train", rows, "--model", tiny("roberta"), "--method", "finetune", "--lr", "3e-3"]
    run(program, "train", *words, "--out", "run")
    assert json.loads(run(program, "evaluate", "--run", "run", "--data", rows, "--json"))["metrics"] == {"accuracy": 1}
