"""What holds for any input. The cases are drawn from fixed seeds."""

import csv
import json
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.resources import files

import msgspec
import pyarrow
import pytest
import tomli_w
import xlsxwriter
from hypothesis import HealthCheck, given, settings, strategies as st
from pyarrow import parquet

from flagprompt import (
    PVP,
    ClozeModel,
    Example,
    FlagpromptError,
    ScoringOptions,
    Task,
    builtin_tasks,
    collate_strategy,
    load_run,
    load_task,
    zero_shot,
)
from flagprompt.cloze.default_patterns import with_written_pvps
from flagprompt.cloze.filling import Template, fill
from flagprompt.tasks.pattern import Field, Marker, literal, parse_pattern
from samples import MULTI, OFFICIAL, SINGLE, probabilities, sentiment

FP32 = ScoringOptions(precision="fp32")
FAMILIES = ["bert", "roberta", "albert", "t5", "gpt2", "llama", "flan", "chat", "glm", "bert-bare"]

TRAPS = ["<mask>", "[MASK]", "</s>", "<extra_id_0>", "<|end|>", "{mask}", "{0}", " ", "\n", "\xa0", ".", "\ud83d"]
TEXT = st.lists(st.text(max_size=30) | st.sampled_from([*TRAPS, "the film was good " * 9]), max_size=8).map("".join)
SLOTS = st.sampled_from(["{a}", "{b}", "{a|lower_first}", "{b|drop_punctuation}"])
WORDS = st.sampled_from([" ", " ", "\n", ". ", '"', "It was", "{sep}", "{{", "}}", "<mask>", "这是"])
PATTERN = st.tuples(SLOTS, st.lists(SLOTS | WORDS, max_size=6)).flatmap(
    lambda drawn: st.permutations([drawn[0], *drawn[1], "{mask}"]).map("".join)
)


def cases(count):
    return settings(max_examples=count, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))


@pytest.fixture(scope="module")
def model(tiny):
    return cache(lambda name: ClozeModel.from_pretrained(tiny(name)))


@pytest.mark.parametrize("name", FAMILIES)
@cases(60)
@given(a=TEXT, b=TEXT, pattern=PATTERN, limit=st.integers(1, 40) | st.integers(100, 220))
def test_any_row_has_one_blank_within_the_limit(model, name, a, b, pattern, limit):
    adapter = model(name).tokenizer
    try:
        strategy = collate_strategy(sentiment(pattern, MULTI, ("a", "b")), adapter, max_length=limit)
        batch = strategy([Example({"a": a, "b": b})])
    except FlagpromptError as error:
        assert f"max_length {limit}" in str(error)
        assert limit < 170  # the longest pattern, as an instruction, leaves room from here on
        return
    [record], mask = batch.records, adapter.get_command("MASK")
    for answer in record.answers:
        layout = model(name).family.lay_out(batch.of([replace(record, answers=(answer,))]), adapter)
        [ids] = layout.inputs["input_ids"].tolist()
        assert len(layout.blanks) == 1
        assert len(ids) <= limit + len(answer) * (name == "glm")  # its answer has positions of its own
        if mask.origin != "alias":
            assert ids.count(mask.id) == {"t5": 1, "glm": 1, "flan": 0}.get(name, len(answer))


@pytest.mark.parametrize("name", ["roberta", "t5", "gpt2", "flan", "chat"])
@cases(100)
@given(a=TEXT, b=TEXT, pattern=PATTERN)
def test_a_template_gives_what_filling_gives(model, name, a, b, pattern):
    parts, row, tokenizer = parse_pattern(pattern, "ab"), Example({"a": a, "b": b}), model(name).tokenizer
    template, filled = Template(parts, ["{x}", "y"], tokenizer), fill(parts, row, ["{x}", "y"], tokenizer)
    assert template.blank == len(filled.before)
    assert template.texts(row) in (None, filled.texts)


@pytest.mark.parametrize("name", ["roberta", "gpt2", "t5", "glm"])
@cases(12)
@given(st.lists(st.tuples(TEXT, TEXT), min_size=2, max_size=5), PATTERN, st.sampled_from([SINGLE, MULTI]), st.data())
def test_scores_depend_on_neither_order_nor_batch_size(model, name, rows, pattern, verbalizer, data):
    predictor = zero_shot(sentiment(pattern, verbalizer, ("a", "b")), model(name), options=FP32)
    expected, order = probabilities(predictor, rows).reshape(-1, 2), data.draw(st.permutations(range(len(rows))))
    predictor.options = replace(FP32, batch_size=data.draw(st.integers(1, 4)))
    assert probabilities(predictor, [rows[index] for index in order]) == pytest.approx(
        expected[order].ravel(), abs=1e-4
    )


LABELS = st.sampled_from([("négatif", "=positive"), (False, True), (3, -7), ("007", "7"), ('a"b', "{mask}")])


@pytest.mark.parametrize("name", ["bert", "gpt2", "flan"])
@cases(5)
@given(rows=st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=3), pattern=PATTERN, labels=LABELS)
def test_saving_and_loading_change_nothing(tiny, tmp_path_factory, name, rows, pattern, labels):
    verbalizer = {str(label): words for label, words in zip(labels, MULTI.values(), strict=True)}
    task = Task(name="any", fields=("a", "b"), labels=labels, pvps=(PVP(pattern, verbalizer),))
    predictor, folder = zero_shot(task, tiny(name), options=FP32), tmp_path_factory.mktemp("run")
    expected = predictor.predict(rows)
    predictor.save(folder)
    loaded = load_run(folder, FP32)
    assert (loaded.task, loaded.predict(rows)) == (task, expected)


def write_rows(path, rows):
    objects = [{"text": text, "label": label} for text, label in rows]
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(objects), path)
    elif path.suffix == ".xlsx":
        with xlsxwriter.Workbook(path) as workbook:
            sheet = workbook.add_worksheet()
            for number, row in enumerate([("text", "label"), *rows]):
                for column, cell in enumerate(row):
                    sheet.write_string(number, column, cell)
    elif path.suffix == ".csv":
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *rows])
    else:
        path.write_text(json.dumps(objects) if path.suffix == ".json" else "\n".join(map(json.dumps, objects)))


CELL = st.text(st.characters(categories=["L", "N", "P", "S", "Zs"], include_characters='\n\t,;"'), max_size=40)


@pytest.mark.parametrize("suffix", ["csv", "json", "jsonl", "parquet", "xlsx"])
@cases(40)
@given(rows=st.lists(st.tuples(CELL, st.sampled_from(list(SINGLE))), min_size=1, max_size=8))
def test_what_is_written_is_read_back(tmp_path, monkeypatch, suffix, rows):
    monkeypatch.setattr("flagprompt.io.json_rows._BLOCK", 64)  # so that values straddle blocks
    write_rows(tmp_path / f"rows.{suffix}", rows)
    assert [(row.fields["text"], row.label) for row in sentiment().read(tmp_path / f"rows.{suffix}")] == rows


PIECES = ["{", "}", "{{", "}}", "|", "a", "mask", "sep", "keep", ".__class__", "[0]", "!r", ":>9", "{a}", "{mask}"]


@cases(1000)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3)).map("".join) | PATTERN)
def test_any_pattern_is_parsed_or_refused(pattern):
    try:
        parts = parse_pattern(pattern, "ab")
    except FlagpromptError as error:
        assert str(error).startswith(f"pattern {pattern!r}")
        return

    def written(part):
        if isinstance(part, str):
            return literal(part)
        return "{" + ("|".join([part.name, *part.filters]) if isinstance(part, Field) else part.value) + "}"

    assert parts.count(Marker.MASK) == 1
    assert parse_pattern("".join(map(written, parts)), "ab") == parts


KEYS = st.sampled_from([*Task.__struct_fields__, *PVP.__struct_fields__, "extends", "label", "text", "0", ""])
NAMES = st.sampled_from(["", "rte", "copa", "choice", "regression", "multi-label", "f1", "text", "label", "0", "x"])
VALUE = st.recursive(
    NAMES | PATTERN | st.booleans() | st.integers(-2, 5) | st.floats() | st.dates(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


def use_or_refuse(path, name, tokenizer):
    """A task that loads must also read and encode, or say why not."""
    try:
        task = load_task(path)
    except FlagpromptError as error:
        assert str(error).startswith(f"{path}: ")
        assert "\n" not in str(error)
        return
    assert msgspec.json.decode(msgspec.json.encode(task), type=Task) == task
    data = path.with_suffix(f".{OFFICIAL[name][0]}")
    data.write_text(OFFICIAL[name][1], encoding="utf-8")
    with suppress(FlagpromptError):
        collate_strategy(with_written_pvps(task, tokenizer.form), tokenizer)(task.read(data))


@cases(600)
@given(name=st.sampled_from(builtin_tasks()), changes=st.dictionaries(KEYS, VALUE, max_size=2), in_pvp=st.booleans())
def test_any_change_to_a_task_file_loads_or_is_refused(model, tmp_path, name, changes, in_pvp):
    content = json.loads(msgspec.json.encode(load_task(name)))
    (content["pvps"][0] if in_pvp else content).update(changes)
    (tmp_path / "task.toml").write_text(tomli_w.dumps(content), encoding="utf-8")
    use_or_refuse(tmp_path / "task.toml", name, model("roberta").tokenizer)


@cases(300)
@given(st.sampled_from(builtin_tasks()), st.integers(0, 600), st.integers(0, 30), st.binary(max_size=4))
def test_any_damage_to_a_task_file_loads_or_is_refused(model, tmp_path, name, start, length, junk):
    content = (files("flagprompt.tasks") / "builtin" / f"{name}.toml").read_bytes()
    (tmp_path / "task.toml").write_bytes(content[:start] + junk + content[start + length :])
    use_or_refuse(tmp_path / "task.toml", name, model("roberta").tokenizer)
