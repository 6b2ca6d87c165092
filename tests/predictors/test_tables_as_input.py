"""A predictor takes a table's rows, and never its columns' names."""

import pandas
import polars
import pytest

from flagprompt import FlagpromptError, rows_to_label, zero_shot
from samples import TEXTS, sentiment

COLUMNS = {"id": [*range(5)], "text": TEXTS, "label": ["positive", "negative", None, None, None]}


@pytest.mark.parametrize("table", [COLUMNS, pandas.DataFrame(COLUMNS), polars.DataFrame(COLUMNS)])
def test_a_table_is_read_by_rows(tiny, table):
    predictor = zero_shot(sentiment(), tiny("bert"))
    assert predictor.predict(table) == predictor.predict(TEXTS)
    assert (predictor.evaluate(table).examples, predictor.evaluate(table).unlabeled) == (2, 3)
    assert {row.fields["text"] for row, _ in rows_to_label(predictor, table)} == set(TEXTS[2:])


def test_a_path_is_not_taken_for_rows():
    with pytest.raises(FlagpromptError, match=r"a file is read with task\.read"):
        sentiment().examples("train.csv")
