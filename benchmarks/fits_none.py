"""How well auto flags rows of labels that were held out of training, on the few-shot sets' training samples."""

import random

import numpy as np
from sklearn.metrics import roc_auc_score

from common import parser, print_machine, report
from flagprompt import fit, read_labelled
from flagprompt.tasks.data.infer_task import new_task


def main():
    options = parser(__doc__).parse_args()
    print_machine()
    for name in ("agnews", "trec", "emotion", "banking77"):
        task, rows = read_labelled(options.data / f"fewshot/{name}/train-0.csv")
        others = [row for n in (1, 2) for row in task.read(options.data / f"fewshot/{name}/train-{n}.csv")]
        held_out = random.Random(0).sample(task.labels, max(1, len(task.labels) // 4))
        known = [label for label in task.labels if label not in held_out]
        predictor = fit(new_task(known), [row for row in rows if row.label in known])
        predictions = predictor.predict([row.fields for row in others])
        is_known = np.array([row.label in known for row in others])
        flagged = np.array([each.doubt == "fits none" for each in predictions])
        area = roc_auc_score(is_known, [each.fit for each in predictions])
        shares = f"{flagged[~is_known].mean():.0%} of {(~is_known).sum()}; known, {flagged[is_known].mean():.0%}"
        report(f"{name}, {len(held_out)} of {len(task.labels)} labels held out", f"flagged {shares}; AUROC {area:.2f}")


if __name__ == "__main__":
    main()
