"""Pattern generation with T5."""

import numpy as np
import pytest
import torch
import transformers
from fitting import EXACT, ROWS

from flagprompt import (
    PVP,
    ClozeModel,
    Example,
    FlagpromptError,
    PromptOptions,
    Task,
    load_task,
    run_experiment,
    search_patterns,
    zero_shot,
)
from flagprompt.methods import patterns
from flagprompt.tasks.pattern import Field, Marker, parse_pattern
from flagprompt.tasks.sampling import sample_rows
from samples import as_csv, reviews, sentiment, two_patterns

PAIRS = Task(
    name="pairs",
    fields=("first", "second"),
    labels=("no", "yes"),
    pvps=(PVP("{first}? {mask}, {second}", {"no": ["No", "false"], "yes": "very true"}),),
)
PAIR_ROWS = [
    Example({"first": "It was wet.", "second": f"The {word}"}, label)
    for word, label in [("dog", "no"), ("rain", "yes")]
]


@pytest.fixture(autouse=True)
def narrow_beam(request, monkeypatch):
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(patterns, "_NARROWEST_BEAM", 3)


@torch.no_grad()
def plain_beam_search(folder, texts, width):
    """The paper's search, with one whole forward pass of transformers for each hypothesis and each row."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).eval()
    first, second, end, dot, space = tokenizer.convert_tokens_to_ids(["<extra_id_0>", "<extra_id_1>", "</s>", ".", "▁"])
    words = set(range(len(tokenizer))) - {*tokenizer.all_special_ids, first, second, space}
    rows = [tokenizer(text, return_tensors="pt")["input_ids"] for text in texts]
    beam = [(0.0, [0, first])]
    while any(ids[-1] != end for _, ids in beam):
        longer = [(score, ids) for score, ids in beam if ids[-1] == end]
        for score, ids in (each for each in beam if each[1][-1] != end):
            logits = [network(input_ids=row, decoder_input_ids=torch.tensor([ids])).logits[0, -1] for row in rows]
            total = sum(each.log_softmax(-1) for each in logits).tolist()
            opener, closer = (second, end) if second in ids else (first, second)
            allowed = words - {dot} if ids[-1] == dot else words
            allowed = {closer} | (allowed if len(ids) - ids.index(opener) <= 8 else set())
            longer += [(score + total[token], [*ids, token]) for token in allowed]
        beam = sorted(longer, reverse=True)[:width]
    return rows, [(score, ids[2 : ids.index(second)], ids[ids.index(second) + 1 : -1]) for score, ids in beam]


@pytest.mark.parametrize("name", ["t5", "flan"])
def test_the_beam_search_maximises_the_papers_sum_over_rows(tiny, tmp_path, name):
    # As it is, a random model never ends a span. Changed so, it does, and FLAN's hypotheses end at different steps.
    model = ClozeModel.from_pretrained(tiny(name), input_form="cloze")
    with torch.no_grad():
        weight = model.network.lm_head.weight
        weight *= 0.3
        weight[[1, 4]] *= 3
    model.save(tmp_path)
    texts = [
        f"{text} <extra_id_0> {word} <extra_id_1>" for text, word in [("the cat was wet", "bad"), ("okay", "good")]
    ]
    rows, expected = plain_beam_search(tmp_path, texts, 5)
    with torch.no_grad():
        found = patterns.beam_search(model, [row[0].tolist() for row in rows], 5)
    assert [[*map(list, each.spans[:2])] for each in found] == [spans for _, *spans in expected]
    assert [each.score for each in found] == pytest.approx([score for score, *_ in expected], abs=1e-3)
    assert name == "t5" or len({len(left) + len(right) for _, left, right in expected}) > 1


@pytest.mark.parametrize(
    ("task", "row", "expected"),
    [
        (sentiment(), ROWS[0], ["The film was bad <0> terrible <1>", ". <0> terrible <1> The film was bad"]),
        (PAIRS, PAIR_ROWS[0], ["It was wet <0> No <1> the dog"]),
        (PAIRS, PAIR_ROWS[1], ["It was wet <0> very true <1> the rain"]),
    ],
)
def test_t5_reads_the_rows_own_label_word_between_two_sentinels(tiny, task, row, expected):
    ours, theirs = (
        ClozeModel.from_pretrained(tiny("t5")).tokenizer,
        transformers.AutoTokenizer.from_pretrained(tiny("t5")),
    )
    found = [patterns.infilling_inputs(task, [row], task.pvps[0], each, ours, 64)[0] for each in patterns.places(task)]
    assert found == [theirs(text.replace("<", "<extra_id_"))["input_ids"] for text in expected]


def test_generated_text_stays_text():
    pattern = patterns.Place("{text}", "").pattern("{text} {mask", "}} {sep}")
    parts = parse_pattern(pattern, ["text"])
    assert [part for part in parts if not isinstance(part, str)] == [Field("text"), Marker.MASK]
    assert "".join(part for part in parts if isinstance(part, str)) == "{text} {mask }} {sep}"


def test_patterns_are_ranked_by_their_calibrated_loss(tiny):
    given = {"generator": tiny("t5"), "model": tiny("roberta"), "options": EXACT}
    found, best = (search_patterns(sentiment(), ROWS, count=count, **given) for count in (3, 1))
    predictors = (zero_shot(found, tiny("roberta"), PromptOptions(pattern=index), EXACT, ROWS) for index in range(3))
    losses = [each.evaluate(ROWS).loss for each in predictors]
    assert losses == sorted(losses)
    assert [float(pvp.source.split()[4]) for pvp in found.pvps] == pytest.approx(losses, abs=1e-3)
    assert best.pvps == found.pvps[:1]


def test_a_common_label_does_not_outweigh_a_rare_one():
    scores, labels = np.array([[2.0, 0.0], [1.0, 3.0]]), np.array([0, 1])
    lopsided = [0] * 9 + [1]
    assert patterns.calibrated_loss(scores[lopsided], labels[lopsided]) == pytest.approx(np.log1p(np.exp(-2)))


def test_a_pairs_blank_stands_between_its_texts(tiny):
    found = search_patterns(PAIRS, PAIR_ROWS, count=2, generator=tiny("t5"), model=tiny("bert"))
    slots = [
        [part for part in parse_pattern(pvp.pattern, PAIRS.fields) if not isinstance(part, str)] for pvp in found.pvps
    ]
    assert slots == [[Field("first", ("drop_punctuation",)), Marker.MASK, Field("second", ("lower_first",))]] * 2


def test_of_many_rows_a_sample_is_encoded_once_for_each_place(tiny, monkeypatch):
    monkeypatch.setattr(patterns, "_MOST_ROWS", 4)
    passes = []

    def watch(module, inputs):
        passes.extend(
            [len(inputs[0])] if getattr(module, "is_decoder", True) is False and hasattr(module, "block") else []
        )

    with torch.nn.modules.module.register_module_forward_pre_hook(watch):
        search_patterns(sentiment(), ROWS, count=1, generator=tiny("t5"), model=tiny("bert"))
    assert sum(passes) == 4 * 2


def test_the_command_writes_a_task_file_among_whose_patterns_a_grid_picks(tiny, cli, write, tmp_path):
    rows, out = write("rows.csv", as_csv(ROWS)), tmp_path / "found.toml"
    command = ["search", "--train", rows, "--model", tiny("bert"), "--out", out, "--generator", tiny("t5")]
    assert "add --patterns" in cli(*command, fails=True).err
    assert "leave out --method" in cli(*command, "--patterns", "--method", "petal", fails=True).err
    printed = cli(*command, "--patterns", "--count", 2).out
    assert printed.splitlines() == [f"{index}: {pvp.pattern}" for index, pvp in enumerate(load_task(out).pvps)]
    dev, test = write("dev.csv", as_csv(reviews(16)[12:])), write("test.csv", as_csv(reviews(20)[16:]))
    grid = {"models": [tiny("bert")], "methods": ["finetune"], "options": {"steps": 1}}
    grid |= {"candidates": {"pattern": "all"}, "tasks": [{"task": out, "train": rows, "dev": dev, "evaluation": test}]}
    [cell] = run_experiment(grid, tmp_path / "grid")
    assert (cell["status"], cell["picked_by"], len(cell["candidates"])) == ("done", "dev", 2)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"generator": "bart"}, "must be a T5"),
        ({"task": load_task("stsb")}, "single-label"),
        ({"task": sentiment(verbalizer={"negative": "bad", "positive": "très"})}, "can't spell the answer 'très'"),
        ({"task": two_patterns(), "prompt": PromptOptions(pattern=(0, 1))}, "give --pattern once"),
        ({"prompt": PromptOptions(calibrate=False)}, "no use for --calibrate"),
        ({"prompt": PromptOptions(max_length=9999)}, "above the model's limit"),
        ({"count": 0}, "at least 1"),
    ],
)
def test_a_search_that_cannot_work_is_refused_before_any_weights_load(tiny, no_weights, given, message):
    given = {"task": sentiment(), **given, "generator": tiny(given.get("generator", "t5"))}
    with pytest.raises(FlagpromptError, match=message):
        search_patterns(train=ROWS, model=tiny("roberta"), **given)


@pytest.mark.slow
def test_t5_base_writes_a_good_pattern_for_sst2(data, all_threads):
    task, model = load_task("sst2"), "distilbert/distilroberta-base"
    rows = task.read(data / "lm-bff/SST-2/16-13/train.tsv")
    found = search_patterns(task, rows, count=1, model=model, options=EXACT)
    held_out = sample_rows(task.read(data / "glue/SST-2/dev.tsv"), 300)
    assert zero_shot(found, model, options=EXACT).evaluate(held_out).metrics["accuracy"] > 0.78  # measured: 0.807
