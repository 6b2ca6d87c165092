"""auto at its defaults on six few-shot sets and one multi-label set, beside SetFit's figures."""

from statistics import fmean

from common import parser, print_machine, report
from flagprompt import AutoOptions, fit, read_labelled
from flagprompt.predictors.analysis import analyse
from flagprompt.predictors.single import TorchScorer

# SetFit 1.2 with paraphrase-mpnet-base-v2 at its defaults, on each set's first sample. It was capped at 150 steps on
# banking77 and goemotions.
SETFIT = {"sst5": 42.8, "cr": 90.0, "emotion": 57.0, "agnews": 83.4, "trec": 84.2, "banking77": 82.7}
SETFIT_MICRO_F1 = 76.5
SEEN_BY_FLAN = ("sst5", "agnews", "trec")


def remember_readings():
    """The models are frozen, so a set's three runs can share what a model makes of a test row."""
    read, known = TorchScorer.read, {}

    def remembering(part, records, *arguments, **named):
        keys = [(part.model.source.name, *row.before, *row.after, row.answers) for row in records.records]
        new = {key: row for key, row in zip(keys, records.records, strict=True) if key not in known}
        known.update(zip(new, read(part, records.of(new.values()), *arguments, **named), strict=True))
        return [known[key] for key in keys]

    TorchScorer.read = remembering


def measure(train, test, unlabeled, fast):
    task, rows = read_labelled(train)
    extra = task.read(unlabeled) if unlabeled else ()
    predictor, examples = fit(task, rows, unlabeled=extra, auto=AutoOptions(fast=fast)), task.read(test)
    predictions = predictor.predict(examples)
    value = predictor.evaluate(examples, predictions=predictions).metrics[task.metric_names[0]]
    estimate = predictor.training["estimate"]
    return {
        "value": 100 * value,
        "error": analyse(task, examples, predictions).calibration_error,
        "estimate": 100 * estimate["value"],
        "is_covered": estimate["low"] <= value <= estimate["high"],
        "models": " + ".join(part.model.source.name.partition("/")[2] for part in predictor.parts),
    }


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--sets", nargs="+", default=[*SETFIT, "goemotions"])
    arguments.add_argument("--fast", action="store_true")
    arguments.add_argument("--unlabeled", action="store_true", help="also give each set's unlabeled rows")
    options = arguments.parse_args()
    print_machine()
    remember_readings()
    results = []
    for name in (name for name in options.sets if name in SETFIT):
        folder = options.data / "fewshot" / name
        unlabeled = options.unlabeled and folder / "unlabeled.csv"
        runs = [measure(folder / f"train-{n}.csv", folder / "test.csv", unlabeled, options.fast) for n in range(3)]
        results += runs
        value, error, estimate = (fmean(run[key] for run in runs) for key in ("value", "error", "estimate"))
        each = ", ".join(f"{run['value']:.1f}" for run in runs)
        noise = 2 * (SETFIT[name] * (100 - SETFIT[name]) / 500) ** 0.5
        title = name + (" (in FLAN-T5's training data)" if name in SEEN_BY_FLAN and not options.fast else "")
        report(title, f"{value:.1f} ({each})", f"SetFit's {SETFIT[name]} - {noise:.1f}", value >= SETFIT[name] - noise)
        print(f"  calibration error {error:.3f}, own estimate {estimate:.1f}; {'; '.join(r['models'] for r in runs)}")
    if len(results) == 3 * len(SETFIT):
        value, error = (fmean(run[key] for run in results) for key in ("value", "error"))
        report("mean accuracy", f"{value:.1f}", 77, value >= 77)
        report("mean calibration error", f"{error:.3f}", 0.08, error <= 0.08)
        report("runs whose interval holds their test accuracy", f"{sum(run['is_covered'] for run in results)} of 18")
    if "goemotions" in options.sets:
        folder = options.data / "multilabel" / "goemotions"
        run = measure(folder / "train.csv", folder / "test.csv", None, options.fast)
        report(
            "goemotions, micro-F1", f"{run['value']:.1f}", f"above {SETFIT_MICRO_F1}", run["value"] > SETFIT_MICRO_F1
        )
        print(f"  own estimate {run['estimate']:.1f}; {run['models']}")


if __name__ == "__main__":
    main()
