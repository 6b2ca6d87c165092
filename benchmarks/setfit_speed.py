"""Times auto beside SetFit on cr and trec. Each timing is a process of its own, one after the other.

Fitting includes loading the models from the disk cache, and not importing the libraries.
"""

import csv
import json
import subprocess
import sys
import time
import venv
from pathlib import Path

SETFIT_MODEL = "sentence-transformers/paraphrase-mpnet-base-v2"


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        return [
            list(column) for column in zip(*((row["text"], row["label"]) for row in csv.DictReader(file)), strict=True)
        ]


def setfit_fitter(scratch):
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    def fit(texts, labels):
        model = SetFitModel.from_pretrained(SETFIT_MODEL)
        arguments = TrainingArguments(output_dir=scratch, save_strategy="no", report_to="none")
        Trainer(model=model, args=arguments, train_dataset=Dataset.from_dict({"text": texts, "label": labels})).train()
        return model

    return fit


def own_fitter(fast):
    import flagprompt.methods.auto  # noqa: F401
    from flagprompt import ClozeClassifier

    return ClozeClassifier(fast=fast).fit


def time_one(who, folder, scratch):
    fit = setfit_fitter(scratch) if who == "setfit" else own_fitter(fast=who == "fast")
    train, (texts, labels) = read(folder / "train-0.csv"), read(folder / "test.csv")
    start = time.perf_counter()
    model = fit(*train)
    fitted = time.perf_counter()
    right = sum(guess == label for guess, label in zip(model.predict(texts), labels, strict=True))
    print(json.dumps([fitted - start, time.perf_counter() - fitted, 100 * float(right) / len(labels)]))


def main():
    import torch

    from common import parser, print_machine, report

    arguments = parser(__doc__)
    arguments.add_argument("--setfit-env", type=Path, default=Path(".venv-setfit"), help="made if it is not there")
    arguments.add_argument("--sets", nargs="+", default=["cr", "trec"])
    options = arguments.parse_args()
    python = options.setfit_env / "bin" / "python"
    if not python.exists():
        venv.create(options.setfit_env, with_pip=True)
        same_torch = f"torch=={torch.__version__.partition('+')[0]}"
        subprocess.run([python, "-m", "pip", "install", "--quiet", same_torch, "setfit"], check=True)
    print_machine()

    def timed(who, name):
        command = [python if who == "setfit" else sys.executable, __file__, who, options.data / "fewshot" / name]
        output = subprocess.run([*command, options.setfit_env / "runs"], stdout=subprocess.PIPE, check=True).stdout
        fit, predict, accuracy = json.loads(output.splitlines()[-1])
        report(f"{name}, {who}", f"fit {fit:.1f} s, predict {predict:.1f} s, accuracy {accuracy:.1f}")
        return fit, predict

    for name in options.sets:
        default, fast, setfit = (timed(who, name) for who in ("default", "fast", "setfit"))
        for what, ratio, target in (
            ("fitting", setfit[0] / default[0], 20),
            ("predicting", setfit[1] / default[1], 1),
            ("predicting with --fast", setfit[1] / fast[1], 3),
        ):
            report(f"{name}, {what}, times SetFit's speed", f"{ratio:.2f}x", f"{target}x", ratio >= target)


if __name__ == "__main__":
    if sys.argv[1:2] in (["default"], ["fast"], ["setfit"]):
        time_one(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
    else:
        main()
