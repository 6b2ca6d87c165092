"""When labels count as ordered."""

import msgspec
import pytest

from flagprompt import FileOptions, FlagpromptError, Task, load_task, read_labelled


def task_of(labels, **keys):
    return Task(name="t", fields=("text",), labels=tuple(labels), **keys)


@pytest.mark.parametrize(
    ("labels", "keys", "values"),
    [
        ([1, 2, 4, 5], {"label": "stars"}, (1, 2, 4, 5)),
        ([0, 1, 2], {"label": "reviewScore"}, (0, 1, 2)),
        (["1 star", "10 stars", "2 Stars"], {}, (1, 10, 2)),
        (["1/5", "3/5", "5/5"], {}, (1, 3, 5)),
        (["★☆☆", "★★☆", "★★★"], {}, (1, 2, 3)),
        ([-1, 0, 1], {}, (-1, 0, 1)),
        ([1, "1,5", 2], {}, (1, 1.5, 2)),
        (["High", "Low", "Medium"], {}, (4, 2, 3)),
        (["negative", "neutral", "positive", "very_negative", "very_positive"], {}, (2, 3, 4, 1, 5)),
        ([10, 20, 40], {"ordered": True}, (10, 20, 40)),
        (["cold", "warm", "hot"], {"ordered": True}, (1, 2, 3)),
        ([0, 1, 2], {}, None),
        ([1, 2, 3, 4, 5], {}, None),
        ([-1, 0, 1, 2], {}, None),
        (["1.1", "1.2", "2.1"], {}, None),
        ([1, 2, 3], {"label": "rating_id"}, None),
        ([1, 2, "n/a"], {"label": "stars"}, None),
        (["negative", "positive"], {}, None),
        (["negative", "neutral", "positive", "mixed"], {}, None),
        ([1, 2, 3], {"label": "stars", "ordered": False}, None),
        ([1, 2, 3], {"label": "stars", "kind": "multi-label"}, None),
    ],
)
def test_labels_are_ordered_only_where_they_can_be_nothing_else(labels, keys, values):
    assert task_of(labels, **keys).label_values == values


def test_a_task_that_was_inferred_remembers_that_its_column_is_a_rating(tmp_path):
    (tmp_path / "rows.csv").write_text("text,label rating\nAwful.,1\nSo so.,3\nLovely.,5\n")
    task, _ = read_labelled(tmp_path / "rows.csv", FileOptions(label_column="label rating"))
    assert msgspec.json.decode(msgspec.json.encode(task), type=Task).label_values == (1, 3, 5)


def test_a_task_that_says_nothing_of_order_stores_nothing_of_it():
    assert load_task("sst5").label_values == (1, 2, 3, 4, 5)
    assert b"ordered" not in msgspec.json.encode(load_task("sst5"))


def test_only_single_labels_can_be_ordered():
    with pytest.raises(FlagpromptError, match="ordered is only for"):
        task_of("abc", kind="multi-label", ordered=True)
