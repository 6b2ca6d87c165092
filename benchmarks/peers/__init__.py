"""Runs other libraries in virtual environments of their own, since their requirements can clash with flagprompt's.

Each script in this folder reads one request as JSON from standard input, and prints its answer as its last line.
"""

import json
import subprocess
import venv
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks import ROOT
from benchmarks.context import Context

# Each library, and the packages that must have the same version as here for the comparison to be fair.
_REQUIREMENTS = {"setfit": ("setfit==1.2.*", ["torch"]), "harness": ("lm_eval[hf]==0.4.13", ["torch", "transformers"])}


def ask_peer(context: Context, peer: str, **request: Any) -> Any:
    """The script's answer. A smoke test installs nothing, so without --environment it gets None."""
    if context.smoke and context.environment is None:
        context.report(peer, "not run, as there is no --environment")
        return None
    folder = context.environment or ROOT / f".venv-{peer}"
    python, (library, shared) = folder / "bin/python", _REQUIREMENTS[peer]
    if not python.exists():
        venv.create(folder, with_pip=True)
        pins = [f"{name}=={version(name).partition('+')[0]}" for name in shared]
        subprocess.run([python, "-m", "pip", "install", "--quiet", library, *pins], check=True)
    words = [python, Path(__file__).with_name(f"run_{peer}.py")]
    output = subprocess.run(words, input=json.dumps(request), stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])
