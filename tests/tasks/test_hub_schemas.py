"""Splits in the hub's schemas are read as the official files are."""

import datasets
import pytest

from flagprompt import FlagpromptError, load_task
from samples import OFFICIAL


def classes(*names):
    return datasets.ClassLabel(names=list(names))


STORY = "Ada met Bo Li in Rome.\n@highlight\nAda left"


# Each task's rows as the hub has them, its label's feature, and the labels that should come of them.
HUB = {
    "rte": (
        {"premise": "A.", "hypothesis": "B."},
        classes("entailment", "not_entailment"),
        ["entailment", "not_entailment"],
    ),
    "mnli": (
        {"premise": "A.", "hypothesis": "B."},
        classes("entailment", "neutral", "contradiction"),
        ["entailment", "neutral"],
    ),
    "wnli": ({"sentence1": "A.", "sentence2": "B."}, classes("not_entailment", "entailment"), ["0", "1"]),
    "qqp": ({"question1": "A?", "question2": "B?"}, classes("not_duplicate", "duplicate"), ["0", "1"]),
    "stsb": ({"sentence1": "A.", "sentence2": "B."}, datasets.Value("float32"), [0.0, 1.0]),
    "agnews": ({"text": "A."}, classes("World", "Sports", "Business", "Sci/Tech"), ["World", "Sports"]),
    "boolq": ({"passage": "A.", "question": "b"}, classes("False", "True"), [False, True]),
    "copa": (
        {"premise": "A.", "choice1": "B.", "choice2": "C.", "question": "cause"},
        classes("choice1", "choice2"),
        [0, 1],
    ),
    "multirc": (
        {"paragraph": "A.", "question": "B?", "answer": "C", "idx": {"paragraph": 0, "question": 1, "answer": 2}},
        classes("False", "True"),
        [0, 1],
    ),
    "wsc": (
        {
            "text": "The cup hit the wall and it broke.",
            "span1_text": "The cup",
            "span1_index": 0,
            "span2_text": "it",
            "span2_index": 6,
        },
        classes("False", "True"),
        [False, True],
    ),
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stores a split as the hub does, and has `datasets` load it from there."""
    load = datasets.load_dataset

    def store(name, data):
        data.to_parquet(tmp_path / "hub/validation-00000-of-00001.parquet")
        expected = load_task(name).hub

        def local(path, config, split):
            assert (path, config) == (expected.path, expected.name)
            return load(str(tmp_path / "hub"), split=split, cache_dir=tmp_path / "cache")

        monkeypatch.setattr(datasets, "load_dataset", local)

    (tmp_path / "hub").mkdir()
    return store


@pytest.mark.parametrize("name", HUB)
def test_the_hubs_schema(hub, name):
    row, feature, labels = HUB[name]
    hub(
        name, datasets.Dataset.from_list([row | {"label": label} for label in (0, 1, -1)]).cast_column("label", feature)
    )
    assert [row.label for row in load_task(name).read("hub:validation")] == [*labels, None]


def test_records_schema_on_the_hub(hub, write):
    spans = {"text": ["Ada", "Bo Li", "Rome", "Ada"], "start": [0, 8, 17, 34], "end": [3, 13, 21, 37]}
    row = {"passage": STORY, "query": "Then @placeholder's train left.", "entity_spans": spans, "answers": ["Ada"]}
    hub("record", datasets.Dataset.from_list([row | {"idx": {"passage": 1, "query": 0}}]))
    task = load_task("record")
    assert task.read("hub:validation") == task.read(write("rows.jsonl", OFFICIAL["record"][1]))[:1]
    with pytest.raises(FlagpromptError, match=r"hub:test: .* can't be loaded"):
        task.read("hub:test")
