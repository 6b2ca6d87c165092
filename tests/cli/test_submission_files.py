"""`predict --submission` writes the leaderboards' formats."""

import json

from flagprompt import load_task
from samples import OFFICIAL

SUBMISSIONS = {
    "boolq": [{"idx": 0, "label": "true"}, {"idx": 1, "label": "false"}],
    "rte": [{"idx": 0, "label": "entailment"}, {"idx": 1, "label": "not_entailment"}],
    "copa": [{"idx": 0, "label": 0}, {"idx": 1, "label": 1}],
    "record": [{"idx": 0, "label": "Ada"}, {"idx": 1, "label": "Bo Li"}],
    "multirc": [
        {"idx": 3, "passage": {"questions": [{"idx": 9, "answers": [{"idx": 0, "label": 1}, {"idx": 1, "label": 0}]}]}}
    ],
}


def test_submissions(cli, tiny, write, tmp_path):
    from flagprompt import Prediction
    from flagprompt.tasks.benchmarks.submissions import submission_lines

    def perfect(name, benchmark):
        task = load_task(name)
        rows = task.read(write(f"rows.{OFFICIAL[name][0]}", OFFICIAL[name][1]))
        return list(submission_lines(benchmark, task, [(row, Prediction(row.right_labels[0], {})) for row in rows]))

    assert {name: list(map(json.loads, perfect(name, "superglue"))) for name in SUBMISSIONS} == SUBMISSIONS
    assert json.loads(perfect("wsc", "superglue")[0])["label"] in ("True", "False")
    assert perfect("stsb", "glue") == ["index\tprediction\n", "0\t5.000\n", "1\t0.400\n"]
    assert perfect("qnli", "glue")[1:] == ["0\tentailment\n", "1\tnot_entailment\n"]
    command = [
        "predict",
        "--task",
        "sst2",
        "--model",
        tiny("bert"),
        "--data",
        write("a.tsv", "index\tsentence\n7\tgood\n"),
    ]
    cli(*command, "--submission", "glue", "--out", tmp_path / "SST-2.tsv")
    assert (tmp_path / "SST-2.tsv").read_text() in ("index\tprediction\n7\t0\n", "index\tprediction\n7\t1\n")
    assert "is a .tsv file" in cli(*command, "--submission", "glue", "--out", tmp_path / "a.csv", fails=True).err
