"""ClozeClassifier as a scikit-learn estimator."""

import inspect
import json
import pickle
from itertools import pairwise

import datasets
import numpy as np
import pandas
import pytest
import typer
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks

from flagprompt import ClozeClassifier, FlagpromptError
from flagprompt.cli import app
from samples import TOPICS, topical

pytestmark = pytest.mark.usefixtures("tiny_defaults")
X, Y = [row.fields["text"] for row in topical(30)], [row.label for row in topical(30)]
CODES = [list(TOPICS).index(label) for label in Y]
NEW, ANSWERS = ["cat dog dog", "one two three", "food rain wet"], ["pet", "number", "food"]

WITHOUT_DATA = [
    "check_estimator_cloneable",
    "check_estimator_repr",
    "check_estimator_tags_renamed",
    "check_valid_tag_types",
    "check_no_attributes_set_in_init",
    "check_parameters_default_constructible",
    "check_do_not_raise_errors_in_init_or_set_params",
    "check_get_params_invariance",
    "check_set_params",
    "check_mixin_order",
    "check_estimators_unfitted",
]
WITH_DATA = [
    "check_estimators_fit_returns_self",
    "check_estimators_overwrite_params",
    "check_dont_overwrite_parameters",
    "check_dict_unchanged",
    "check_fit_score_takes_y",
    "check_fit_idempotent",
    "check_fit_check_is_fitted",
    "check_estimators_pickle",
    "check_pipeline_consistency",
    "check_classifiers_one_label",
    "check_classifiers_regression_target",
    "check_supervised_y_2d",
    "check_requires_y_none",
    "check_classifiers_multilabel_output_format_predict",
]


class OnNumbers(ClozeClassifier):
    """scikit-learn's checks make up rows of numbers, which this spells as text."""

    def fit(self, X, y):
        return super().fit(self._spelt(X), y)

    def predictions(self, X):
        return super().predictions(self._spelt(X))

    def score(self, X, y):
        return super().score(self._spelt(X), y)

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.one_d_array, tags.input_tags.two_d_array = False, True
        return tags

    def _spelt(self, X):
        if np.asarray(X).dtype.kind == "U":
            return X
        return [" ".join(f"{number:.1f}" for number in np.atleast_1d(row)[:3]) for row in np.asarray(X)]


@pytest.mark.parametrize("check", WITHOUT_DATA + WITH_DATA)
def test_scikit_learns_checks(check):
    estimator = ClozeClassifier() if check in WITHOUT_DATA else OnNumbers(fast=True, precision="fp32")
    getattr(estimator_checks, check)(type(estimator).__name__, estimator)


def test_a_rows_neighbours_change_nothing():
    """scikit-learn's own checks of this ask for more digits than fp32 has."""
    classifier = ClozeClassifier(precision="fp32").fit(X, Y)
    together = classifier.predict_proba(X)
    assert classifier.predict_proba(X[::-1])[::-1] == pytest.approx(together, abs=1e-5)
    assert classifier.predict_proba(X[:1]) == pytest.approx(together[:1], abs=1e-5)


def test_model_selection_and_pipelines():
    pipeline = make_pipeline(
        FunctionTransformer(lambda texts: [text.lower() for text in texts]), ClozeClassifier(fast=True)
    )
    assert cross_val_score(pipeline, [text.upper() for text in X], Y, cv=2).min() > 0.8
    assert cross_val_predict(clone(pipeline), X, Y, cv=2, method="predict_proba").shape == (30, 3)
    search = GridSearchCV(ClozeClassifier(fast=True), {"max_length": [3, 64]}, cv=2).fit(
        [f"so {text}" for text in X], Y
    )
    assert search.best_params_ == {"max_length": 64}
    assert pickle.loads(pickle.dumps(search)).predict(NEW).tolist() == ANSWERS


FRAME = pandas.DataFrame({"id": range(30), "body": X, "topic": Y}, index=range(100, 130))
FORMS = {
    "lists": (X, Y),
    "arrays": (np.array(X), np.array(Y)),
    "a column": (np.array(X, dtype=object)[:, None], Y),
    "series": (FRAME.body.astype("string"), FRAME.topic.astype("category")),
    "frame": (FRAME[["id", "body"]], FRAME.topic),
    "frame with labels": (FRAME, None),
    "data set": (datasets.Dataset.from_pandas(FRAME), None),
    "data set's columns": tuple(datasets.Dataset.from_pandas(FRAME)[name] for name in ("body", "topic")),
    "dictionaries": (FRAME.to_dict("records"), None),
    "missing labels": ([*X, "cat", None], pandas.Series([*Y, None, np.nan])),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_the_same(form):
    classifier = ClozeClassifier(fast=True).fit(*FORMS[form])
    assert classifier.classes_.tolist() == sorted(TOPICS)
    expected = ClozeClassifier(fast=True).fit(X, Y, unlabeled=["cat"] if form == "missing labels" else None)
    assert classifier.predict_proba(NEW) == pytest.approx(expected.predict_proba(NEW))
    assert classifier.score(*FORMS[form]) == 1


@pytest.mark.parametrize(
    "names", [[10, 2, -1], [True, False, False], [0.5, 1.0, 2.5], ["b", "C", "a"], ["10", "9", "007"]]
)
def test_labels_come_back_as_they_were_given(tmp_path, names):
    labels = [names[code] for code in CODES]
    ClozeClassifier(fast=True).fit(X, labels).save(tmp_path / "run")
    classifier = ClozeClassifier.load(tmp_path / "run")
    assert (classifier.classes_.tolist(), classifier.fast) == (sorted(set(names)), True)
    assert (classifier.predict(X).tolist(), classifier.predict(X).dtype) == (labels, np.array(labels).dtype)
    assert classifier.classes_[classifier.predict_proba(X).argmax(axis=1)].tolist() == labels


def test_a_label_that_a_fold_lacks_is_a_miss():
    assert ClozeClassifier(fast=True).fit(X, Y).score([*NEW, "cat", "dog"], [*ANSWERS, "fish", None]) == 0.75


def test_a_score_needs_a_label_and_a_weight_for_each_row():
    classifier, answers = ClozeClassifier(fast=True).fit(X, Y), [*ANSWERS[:2], "fish"]
    assert classifier.score(NEW, answers, [1, 2, 5]) == 3 / 8
    for weights in ([1, 2], [1, 2, 5, 7]):
        with pytest.raises(FlagpromptError, match="a number for each of 3 rows"):
            classifier.score(NEW, answers, weights)
    with pytest.raises(FlagpromptError, match="at least 0"):
        classifier.score(NEW, answers, [1, 2, -1])
    with pytest.raises(FlagpromptError, match="no row has a label"):
        classifier.score(NEW, [None] * 3)


def test_a_data_sets_class_names_describe_its_numbers():
    data = datasets.Dataset.from_dict({"text": [*X, "cat"], "label": [*CODES, -1]})
    classifier = ClozeClassifier(fast=True).fit(data.cast_column("label", datasets.ClassLabel(names=list(TOPICS))))
    assert classifier.predictor_.task.descriptions == {"0": "pet", "1": "food", "2": "number"}
    assert classifier.predict(NEW).tolist() == [0, 2, 1]


def test_multi_label_lists_and_matrices(tmp_path):
    texts = X + [f"{first} {second}" for first, second in pairwise(X)]
    sets = [[label] for label in Y] + [sorted(pair) for pair in pairwise(Y)]
    assert ClozeClassifier(fast=True).fit(texts, sets).predict(texts[29:31]).tolist() == sets[29:31]
    matrix = pandas.DataFrame([{name: int(name in labels) for name in TOPICS} for labels in sets])
    ClozeClassifier(fast=True).fit(texts, matrix).save(tmp_path / "run")
    classifier = ClozeClassifier.load(tmp_path / "run")
    assert classifier.classes_.tolist() == list(TOPICS)
    assert (classifier.predict(texts) == matrix.to_numpy()).mean() > 0.95


@pytest.mark.parametrize("method", ["finetune", "supervised"])
@pytest.mark.parametrize("is_multi", [False, True])
def test_the_other_methods(tiny, cli, write, tmp_path, method, is_multi):
    labels = [[label] for label in Y] if is_multi else Y
    classifier = ClozeClassifier(method=method, model=tiny("roberta"), steps=80, lr=3e-3).fit(
        X, labels, dev=(X, labels)
    )
    assert classifier.score(X, labels) > 0.9
    classifier.save(tmp_path / "run")
    lines = cli("predict", "--run", tmp_path / "run", "--data", write("a.txt", "\n".join(NEW))).out.splitlines()
    assert [json.loads(line)["label"] for line in lines] == classifier.predict(NEW).tolist()


def test_it_has_every_option_of_the_command_line():
    commands = typer.main.get_command(app).commands
    flags = {flag.name for name in ("train", "predict") for flag in commands[name].params}
    as_arguments = {"train_files", "data", "sheet", "out", "run", "labels", "task_name", "describe", "submission"}
    as_arguments |= {"encoding", "separator", "header_row"}  # of files, which an estimator never reads
    as_arguments |= {"probabilities", "dry_run", "ranks", "device_memory"}  # `predict_proba`, and the dry run's own
    arguments = inspect.signature(ClozeClassifier.fit).parameters.keys()
    assert flags - as_arguments - arguments <= ClozeClassifier().get_params().keys()


def test_no_examples_and_abstaining():
    assert ClozeClassifier(fast=True).fit_labels(["food", "cat"]).predict(["cat"]).tolist() == ["cat"]
    known = [pair for pair in zip(X, Y, strict=True) if pair[1] != "number"]
    classifier = ClozeClassifier(abstain=True).fit(*zip(*known, strict=True))
    assert classifier.predict([X[0], NEW[1]]).tolist() == ["pet", None]
    assert classifier.predictions([NEW[1]])[0].doubt == "fits none"
    assert classifier.predict([]).shape == (0,)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (("one text", Y), "a list of rows"),
        ((np.zeros((30, 2)), Y), "must be text"),
        ((X, Y[1:]), "30 rows and 29 labels"),
        (([], []), "no rows"),
    ],
)
def test_bad_data_is_named(no_weights, data, message):
    with pytest.raises(FlagpromptError, match=message):
        ClozeClassifier().fit(*data)
    with pytest.raises(NotFittedError):
        ClozeClassifier().predict(X)


def test_shots_keeps_the_rows_with_no_label():
    apart = ClozeClassifier(fast=True, shots=2).fit(X, Y, unlabeled=["cat"])
    blank = ClozeClassifier(fast=True, shots=2).fit([*X, "cat"], [*Y, None])
    assert blank.predict_proba(NEW) == pytest.approx(apart.predict_proba(NEW))
