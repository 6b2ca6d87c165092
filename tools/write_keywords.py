"""Writes flagprompt/keywords.py from flagprompt/options.py, where each option is declared. `make keywords` runs it."""

import ast
import subprocess
import sys
import textwrap
from dataclasses import fields
from pathlib import Path

from flagprompt import options
from flagprompt.options import (
    AutoOptions,
    DoubtOptions,
    FileOptions,
    MethodOptions,
    PromptOptions,
    TaskOptions,
    TrainingOptions,
)

TARGET = Path(options.__file__).with_name("keywords.py")
# An estimator reads no files, and takes its descriptions as a dictionary.
NOT_FOR_AN_ESTIMATOR = {"sheet", "encoding", "separator", "header_row", "describe"}
HEAD = '''"""The options as keyword arguments, for editors and type checkers.

`make keywords` writes this file from options.py, so make any change there.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict

from flagprompt.options import DeviceMapName, FormName, PeftName, Precision, QuantizationName, TrackerName
'''


def declared_types():
    """Each field's type as options.py spells it. Where that is a tuple, one value or a list will do too."""
    nodes = ast.walk(ast.parse(Path(options.__file__).read_text(encoding="utf-8")))
    declared = [node for node in nodes if isinstance(node, ast.AnnAssign) and isinstance(node.value, ast.Call)]
    types = {ast.unparse(node.target): ast.unparse(node.annotation) for node in declared}
    for name, kind in types.items():
        if kind.endswith(", ...]"):
            item = kind.removeprefix("tuple[").removesuffix(", ...]")
            types[name] = f"{item} | Sequence[{item}]"
    return types


def members(groups, with_defaults=False):
    types, lines = declared_types(), []
    for spec in (spec for group in groups for spec in fields(group) if spec.name not in NOT_FOR_AN_ESTIMATOR):
        lines.append(f"    {spec.name}: {types[spec.name]}" + f" = {spec.default!r}" * with_defaults)
        lines += textwrap.wrap(f'"""{spec.metadata["help"]}"""', 120, initial_indent="    ", subsequent_indent="    ")
    return "\n".join(lines)


def source():
    of_fit = [PromptOptions, AutoOptions, MethodOptions]
    text = f'''{HEAD}

class TrainingKeywords(TypedDict, total=False):
    """The keywords of `Trainer`."""

{members([TrainingOptions])}


class FitKeywords(TrainingKeywords, total=False):
    """The keywords of `fit`."""

{members(of_fit)}


@dataclass(kw_only=True, repr=False, eq=False)
class EstimatorParameters:
    """The options that `ClozeClassifier` takes as parameters."""

{members([FileOptions, TaskOptions, DoubtOptions, *of_fit, TrainingOptions], with_defaults=True)}
'''
    formatter = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(TARGET)]
    return subprocess.run(formatter, input=text, capture_output=True, encoding="utf-8", check=True).stdout


if __name__ == "__main__":
    if "--check" not in sys.argv:
        TARGET.write_text(source(), encoding="utf-8")
    elif TARGET.read_text(encoding="utf-8") != source():
        sys.exit(f"{TARGET.name} is out of date; run `make keywords`")
