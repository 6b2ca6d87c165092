"""`python -m benchmarks CASE [options]` runs one case, and `python -m benchmarks` lists them."""

import argparse
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.context import Context


class Case(NamedTuple):
    function: str  # MODULE.NAME in this package. It is imported only to be run, so that the list needs no torch.
    summary: str
    options: str = "data"  # keys of OPTIONS


CASES = {
    "auto": Case(
        "auto.accuracy", "auto's accuracy on seven few-shot sets", "data only samples fast unlabeled precision"
    ),
    "setfit": Case(
        "against_setfit.few_shot", "auto's speed and accuracy beside SetFit's", "data only precision environment"
    ),
    "many-rows": Case(
        "against_setfit.many_rows", "The same with 2,000 labelled rows", "data only precision environment"
    ),
    "harder": Case(
        "auto.harder", "auto's accuracy on long texts and other languages", "data only rows unlabeled precision"
    ),
    "languages": Case("auto.languages", "How many rows get no label from auto for their language"),
    "fits-none": Case("auto.fits_none", "How well auto flags rows of labels that it never saw", "data only precision"),
    "explain": Case(
        "explaining.deletion", "Deleting explain's top words, against words at random", "data only rows fast precision"
    ),
    "chart": Case("chart.draw", "Draw docs/accuracy-and-speed.png from the tables of the docs", ""),
    "finetune": Case("finetuning.accuracy", "Accuracy on SST-2 and CB after 60 steps", "data only"),
    "choice-tasks": Case("papers.choice_tasks", "COPA and WSC, zero-shot and fine-tuned", "data only out dry_run"),
    "lm-bff": Case("papers.lm_bff", "roberta-large on LM-BFF's own splits", "data only out dry_run"),
    "superglue": Case("papers.superglue", "SuperGLUE from FewGLUE's 32 rows", "data only out dry_run"),
    "pet": Case("papers.pet", "PET's student beside its teachers, and iPET with no labels", "data only out dry_run"),
    "family": Case("family.run", "Generated patterns, a soft verbalizer and T-Few on SST-2", "data only"),
    "pet-cost": Case("pet_cost.run", "The time and peak memory of a whole PET run", "data only"),
    "precision": Case("precision.run", "How far bf16 moves probabilities from fp32's"),
    "speed": Case(
        "speed.run", "Scoring and training against plain transformers and the processor's limit", "data only"
    ),
    "harness": Case("harness.run", "Scores and speed against lm-evaluation-harness", "data only environment"),
    "pipeline": Case("pipeline.run", "Zero-shot classification against transformers' pipeline", "data only"),
    "overhead": Case("overhead.run", "Many answers, demonstrations, one text, start-up and tokenizing", "data only"),
    "reading": Case("reading.run", "Reading a large file in each format, against a plain loop", "data only"),
    "scaling": Case("scaling.run", "Time and memory on an input and on one ten times its size", "data only"),
    "serving": Case("serving.run", "The server under load, and a run that is pushed and loaded again", "data only"),
    "lora": Case("lora.run", "LoRA's memory, accuracy and speed, in bf16 and in nf4", "data only"),
    "gpu": Case("gpu.run", "Scoring and training on a GPU against plain transformers", "data only"),
    "ranks": Case("ranks.run", "Memory, speed and start-up on two CPU ranks", "only"),
    "rank-memory": Case("ranks.memory_estimates", "The dry run against the peaks of ranks", "only"),
}
OPTIONS: dict[str, dict[str, Any]] = {
    "data": {
        "type": lambda name: Path(name).resolve(),
        "required": True,
        "help": "A folder with superglue/, glue/, lm-bff/, clue/, fewshot/, harder/ and multilabel/ in it.",
    },
    "only": {"nargs": "+", "metavar": "PART", "help": "Run only these data sets or parts. A wrong name lists them."},
    "samples": {"type": int, "choices": (1, 2, 3), "help": "How many of a set's three training samples to use."},
    "rows": {"type": int, "help": "Use only the first so many test rows of each set."},
    "fast": {"action": "store_true", "help": "Train with --fast."},
    "unlabeled": {"action": "store_true", "help": "Give auto each set's unlabeled rows too."},
    "precision": {"choices": ("auto", "fp32", "bf16"), "help": "flagprompt's precision. The docs give fp32."},
    "environment": {"type": Path, "help": "The other library's virtual environment. It is made if it is missing."},
    "out": {"type": Path, "help": "Keep the results here, so that the same command goes on after an interruption."},
    "dry_run": {"action": "store_true", "help": "Check the grids and list their cells."},
    "smoke": {"action": "store_true", "help": "Only check that the case runs, with tiny random models and few rows."},
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description="The measurements of docs/performance.md.")
    commands = parser.add_subparsers(dest="case", metavar="CASE", title="cases")
    for name, case in CASES.items():
        command = commands.add_parser(name, help=case.summary, description=case.summary)
        for option in (*case.options.split(), "smoke"):
            command.add_argument(f"--{option.replace('_', '-')}", default=argparse.SUPPRESS, **OPTIONS[option])
    return parser


def main(arguments: list[str] | None = None) -> None:
    parser = build_parser()
    options = vars(parser.parse_args(arguments))
    if (name := options.pop("case")) is None:
        parser.print_help()
        return
    if "data" in options and not options["data"].is_dir():
        parser.error(f"{options['data']} is not a folder")

    from benchmarks.measuring import machine, silence_logs
    from flagprompt.utils.hub import bound_timeout

    silence_logs()
    bound_timeout()
    print(machine(), flush=True)
    module, function = CASES[name].function.split(".")
    with tempfile.TemporaryDirectory() as scratch:
        getattr(import_module(f"benchmarks.{module}"), function)(Context(Path(scratch), **options))


if __name__ == "__main__":
    main()
