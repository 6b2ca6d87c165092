"""Generated patterns, a soft verbalizer and T-Few on one of LM-BFF's SST-2 splits, each beside plain fine-tuning."""

import time
from typing import Any

from benchmarks.context import DISTILROBERTA, FLAN_SMALL, T5, Context
from flagprompt import Example, ScoringOptions, Task, fit, load_task, search_patterns
from flagprompt.tasks.sampling import sample_rows

_SST2 = load_task("sst2")
_EVALUATION_ROWS = 300
_STEPS = {"finetune": 60, "soft-verbalizer": 60, "t-few": 300}  # T-Few's own 1,000 take long on a CPU


def run(context: Context) -> None:
    context.run_parts({"patterns": _patterns, "soft-verbalizer": _soft_verbalizer, "t-few": _t_few})


def _patterns(context: Context) -> None:
    models: dict[str, Any] = {"generator": context.model(T5), "model": context.model(DISTILROBERTA)}
    start = time.process_time()
    found = search_patterns(_SST2, _training_rows(context), options=ScoringOptions(precision="fp32"), **models)
    context.report("generating and ranking patterns, CPU seconds", f"{time.process_time() - start:.0f}")
    for pvp in found.pvps:
        context.report(pvp.pattern, pvp.source)
    for name, task in (("the best generated pattern", found), ("the manual pattern", _SST2)):
        for method in ("zero-shot", "finetune"):
            _measure(context, f"{method}, {name}", task, DISTILROBERTA, method)


def _soft_verbalizer(context: Context) -> None:
    _measure(context, "soft-verbalizer", _SST2, DISTILROBERTA, "soft-verbalizer")


def _t_few(context: Context) -> None:
    for method in ("zero-shot", "t-few", "finetune"):
        _measure(context, method, _SST2, FLAN_SMALL, method)


def _training_rows(context: Context) -> list[Example]:
    rows = _SST2.read(context.data / "lm-bff/SST-2/16-13/train.tsv")
    return rows[:: context.size(1, 8)]  # they are sorted by label


def _measure(context: Context, name: str, task: Task, model: str, method: str) -> None:
    rows = sample_rows(context.read(task, "glue/SST-2/dev.tsv"), _EVALUATION_ROWS)
    train = _training_rows(context)
    options: dict[str, Any] = {"steps": context.size(_STEPS[method], 2)} if method in _STEPS else {}
    predictor = fit(task, train, method=method, model=context.model(model), pattern=0, precision="fp32", **options)
    result = predictor.evaluate(rows)
    context.report(f"{model}: {name}", f"accuracy {result.metrics['accuracy']:.1%}, log-loss {result.loss:.2f}")
