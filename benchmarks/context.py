"""What a case is given: its options, its data and its models, and a way to report figures."""

import runpy
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks import ROOT

if TYPE_CHECKING:
    from flagprompt import Example, Task


ROBERTA, ROBERTA_LARGE = "FacebookAI/roberta-base", "FacebookAI/roberta-large"
BERT, GPT2 = "google-bert/bert-base-uncased", "openai-community/gpt2"
FLAN, FLAN_SMALL = "google/flan-t5-base", "google/flan-t5-small"
DISTILROBERTA, T5 = "distilbert/distilroberta-base", "google-t5/t5-base"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The random models of tests/tiny.py that stand in for them in a smoke test.
_TINY = {ROBERTA: "roberta", ROBERTA_LARGE: "roberta", BERT: "bert", GPT2: "gpt2", FLAN: "flan", FLAN_SMALL: "flan"}
_TINY |= {DISTILROBERTA: "roberta", T5: "t5", SMOLLM: "chat"}
_SMOKE_ROWS = 8


@dataclass(frozen=True)
class Context:
    """The fields after `scratch` are command-line options, which `OPTIONS` in `__main__.py` describes."""

    scratch: Path  # an empty folder, deleted afterwards
    smoke: bool = False
    data: Path = Path()
    only: Collection[str] = ()
    samples: int = 3
    rows: int | None = None
    fast: bool = False
    unlabeled: bool = False
    precision: str = "auto"
    environment: Path | None = None
    out: Path | None = None
    dry_run: bool = False

    def size[T](self, full: T, smoke: T) -> T:
        return smoke if self.smoke else full

    def model(self, name: str) -> str:
        """The name itself, or in a smoke test the folder of a tiny model of its family."""
        if not self.smoke:
            return name
        folder = self.scratch / f"tiny-{_TINY[name]}"
        if not folder.exists():
            folder.mkdir()
            runpy.run_path(str(ROOT / "tests/tiny.py"))["build"](_TINY[name], folder)
        return str(folder)

    def auto_options(self, fast: bool = False) -> dict[str, object]:
        """Keywords for the method auto, which picks its own models except in a smoke test."""
        models = {"embedding_model": self.model(BERT)} if self.smoke else {"fast": fast}
        return models | {"precision": self.precision}

    def read(self, task: Task, path: str, most: int | None = None) -> list[Example]:
        """The first rows of a file in the data folder."""
        return task.read(self.data / path)[: self.size(most, min(most or _SMOKE_ROWS, _SMOKE_ROWS))]

    def selected(self, names: Collection[str]) -> list[str]:
        """Those of a case's parts that --only asks for."""
        for name in set(self.only).difference(names):
            sys.exit(f"error: this case has no part {name!r}; it has {', '.join(names)}")
        return [name for name in names if not self.only or name in self.only]

    def run_parts(self, parts: Mapping[str, Callable[[Context], None]]) -> None:
        for name in self.selected(parts):
            parts[name](self)

    def report(self, name: str, shown: str) -> None:
        print(f"{name:<76} {shown}", flush=True)

    def compare(
        self, name: str, value: float, form: str = "{:.2f}x", *, least: float | None = None, most: float | None = None
    ) -> None:
        """Report a figure beside its target, if it has one. A smoke test's figures mean nothing, so they have none."""
        shown = form.format(value)
        for word, bound, sign in (("least", least, 1), ("most", most, -1)):
            if bound is not None and not self.smoke:
                shown += f"  (at {word} {form.format(bound)}: {'met' if sign * (value - bound) >= 0 else 'MISSED'})"
        self.report(name, shown)
