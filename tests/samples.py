"""Small tasks and rows for tests. All text and labels are model-written."""

import json
import random
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from flagprompt import PVP, Choice, Example, Task

TASK = """
fields = ["text"]
labels = ["negative", "positive"]
[[pvps]]
pattern = "{text} It was {mask}."
verbalizer = { negative = "terrible", positive = "great" }
"""
SINGLE = {"negative": "terrible", "positive": "great"}
MULTI = {"negative": "very very bad", "positive": "very good"}
TEXTS = ["the film was good", "bad food.", "It was not a very good film and the food was wet", "okay", "rain, rain"]


def sentiment(pattern="{text} It was {mask}.", verbalizer=SINGLE, fields=("text",), **settings):
    pvp = PVP(pattern, verbalizer, **settings)
    return Task(name="sentiment", fields=fields, labels=tuple(verbalizer), pvps=(pvp,))


def two_patterns(verbalizer=SINGLE):
    pvps = (PVP("{text} It was {mask}.", verbalizer), PVP("{text} Overall {mask}.", verbalizer))
    return Task(name="sentiment", fields=("text",), labels=tuple(verbalizer), pvps=pvps)


def reviews(count=12):
    """Rows of several lengths that the word `good` or `bad` decides."""
    subjects = ["film", "food", "cat and the dog", "rain", "dog", "very wet dog and the very dry cat"]
    return [
        Example(
            {"text": f"the {subjects[index // 2 % 6]}{' one' * (index // 12)} was {['bad', 'good'][index % 2]}"},
            ["negative", "positive"][index % 2],
        )
        for index in range(count)
    ]


def choice_task(pattern="{text} because {mask}.", **settings):
    return Task(name="why", kind="choice", fields=("text",), choices=("options",), pvps=(PVP(pattern, **settings),))


def choice_rows():
    rows = [
        ("the cat was wet", ["rain", "the food was good", "a dog"], "rain"),
        ("the dog was dry", ["it was not rain", "zebra"], "it was not rain"),
        ("the film was very very bad", ["one", "two", "it was terrible", "it was bad", "a cat"], ("it was bad", "two")),
    ]
    return [Example({"text": text}, label, tuple(Choice(o, o) for o in options)) for text, options, label in rows]


def referent_task(**settings):
    pvp = PVP("{text} It was {mask}.", **{"decoding": "free"} | settings)
    return Task(name="who", kind="choice", fields=("text",), choices=("a", "b"), labels=(False, True), pvps=(pvp,))


def referent_rows():
    """As WSC's: the first choice is the candidate, and the label says whether it is what the text is about."""
    return [
        Example({"text": f"{subject} was {state}"}, candidate == subject, (Choice(candidate, True), Choice("x", False)))
        for subject, state in [("the cat", "wet"), ("rain", "good"), ("the very wet dog", "not very bad")]
        for candidate in (subject, "the food")
    ]


def probabilities(predictor, inputs):
    """Every probability of every row, in one flat array."""
    return np.array([value for each in predictor.predict(inputs) for value in each.probabilities.values()])


def as_csv(examples):
    return "text,label\n" + "".join(f"{row.fields['text']},{row.label}\n" for row in examples)


def _lines(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _tsv(header, *rows):
    return "".join(line.replace("|", "\t") + "\n" for line in (header, *rows) if line)


def _entailment(*labels):
    return _lines(*({"premise": f"A {x} sat.", "hypothesis": "It sat.", "label": x} for x in labels))


_STORY = "Ada met Bo Li in Rome.\n@highlight\nAda left"
_ENTITIES = [{"start": 0, "end": 2}, {"start": 8, "end": 12}, {"start": 17, "end": 20}, {"start": 34, "end": 36}]
_ANSWERS = [{"text": "Ada", "idx": 0, "label": 1}, {"text": "Bo", "idx": 1, "label": 0}]
_SPANS = {"span1_text": "The cup", "span1_index": 2, "span2_text": "it", "span2_index": 8}
_CHINESE_SPANS = {"span1_text": "小猫", "span1_index": 0, "span2_text": "它", "span2_index": 5}

# For each built-in task, a file in its official format: the suffix and the content.
OFFICIAL = {
    "boolq": (
        "jsonl",
        _lines(*({"passage": f"It is {x}.", "question": "is it so", "label": x} for x in (True, False))),
    ),
    "cb": ("jsonl", _entailment("entailment", "contradiction", "neutral")),
    "rte": ("jsonl", _entailment("entailment", "not_entailment")),
    "axg": ("jsonl", _entailment("entailment", "not_entailment")),
    "axb": (
        "jsonl",
        _lines(*({"sentence1": x, "sentence2": "B.", "label": x} for x in ("entailment", "not_entailment"))),
    ),
    "copa": (
        "jsonl",
        _lines(
            {"premise": "I got wet.", "choice1": "It rained.", "choice2": "I slept.", "question": "cause", "label": 0},
            {
                "premise": "It rained.",
                "choice1": "Tom sang.",
                "choice2": "I got wet.",
                "question": "effect",
                "label": 1,
            },
        ),
    ),
    "multirc": (
        "jsonl",
        _lines(
            {
                "idx": 3,
                "passage": {
                    "text": "Ada left.",
                    "questions": [{"question": "Who left?", "idx": 9, "answers": _ANSWERS}],
                },
            }
        ),
    ),
    "record": (
        "jsonl",
        _lines(
            {
                "idx": 1,
                "passage": {"text": _STORY, "entities": _ENTITIES},
                "qas": [
                    {"query": "Then @placeholder's train left.", "answers": [{"text": "Ada"}], "idx": 0},
                    {"query": "@placeholder stayed.", "answers": [{"text": "Bo Li"}, {"text": "Rome"}], "idx": 1},
                ],
            }
        ),
    ),
    "wic": (
        "jsonl",
        _lines(
            *({"word": "run", "sentence1": "I run.", "sentence2": f"A {x} run.", "label": x} for x in (True, False))
        ),
    ),
    "wsc": (
        "jsonl",
        _lines(
            *(
                {"text": f"Ada put the cup on the shelf and it {v}.", "target": _SPANS, "label": x}
                for v, x in [("broke", True), ("sagged", False)]
            )
        ),
    ),
    "cola": ("tsv", _tsv("", "x1|1||The cat sat.", "x1|0|*|Sat cat the.")),
    "sst2": ("tsv", _tsv("sentence|label", "a fine film . |1", "dull |0")),
    "mrpc": (
        "tsv",
        _tsv("\ufeffQuality|#1 ID|#2 ID|#1 String|#2 String", '1|1|2|"Go, he said.|He said "go".', "0|3|4|A.|B."),
    ),
    "qqp": (
        "tsv",
        _tsv(
            "id|qid1|qid2|question1|question2|is_duplicate",
            '0|1|2|"What is ""PET""?"|What is it?|1',
            "1|3|4|Why?|How?|0",
        ),
    ),
    "stsb": (
        "tsv",
        _tsv("index|genre|sentence1|sentence2|score", "0|news|A cat.|A cat.|5.000", "1|news|A cat.|Rain.|0.400"),
    ),
    "mnli": (
        "tsv",
        _tsv(
            "index|sentence1|sentence2|label1|gold_label",
            "0|A.|B.|neutral|entailment",
            "1|C.|D.|neutral|neutral",
            "2|E.|F.|neutral|contradiction",
        ),
    ),
    "qnli": (
        "tsv",
        _tsv("index|question|sentence|label", "0|Who?|Ada did.|entailment", "1|When?|Bo did.|not_entailment"),
    ),
    "wnli": ("tsv", _tsv("index|sentence1|sentence2|label", "0|It fell.|The cup fell.|1", "1|It fell.|Ada fell.|0")),
    "afqmc": ("json", _lines(*({"sentence1": "怎么还款", "sentence2": f"如何还钱{x}", "label": x} for x in "01"))),
    "tnews": ("json", _lines({"label": 103, "sentence": "今天的比赛"}, {"label": "114", "sentence": "股票上涨"})),
    "cluewsc": (
        "json",
        _lines(
            *(
                {"text": f"小猫饿了，它{v}", "target": _CHINESE_SPANS, "label": x}
                for v, x in [("叫", "true"), ("跑", "false")]
            )
        ),
    ),
    "agnews": ("csv", '"2","Cup final","The home side won."\n"4","New chip","It is small, and fast."\n'),
    "sst5": ("csv", "text,label\nfine,positive\nawful,very negative\n"),
    "trec": ("csv", "text,label\nWho is Ada ?,person\nWhere is Rome ?,location\n"),
}


TICKETS = Path(__file__).parents[1] / "examples" / "tickets"
TOPICS = {
    "pet": ["cat", "dog"],
    "food": ["food", "rain", "wet"],
    "number": ["one", "two", "three", "four", "five"],
}


def topical(count, seed=0, labels=tuple(TOPICS), noise=0.0):
    """Rows whose words come from their label's topic, or at the rate `noise`, from any."""
    generator, every_word = random.Random(seed), [word for words in TOPICS.values() for word in words]

    def text(label):
        sources = (every_word if generator.random() < noise else TOPICS[label] for _ in range(generator.randint(4, 9)))
        return " ".join(map(generator.choice, sources))

    return [Example({"text": text(label)}, label) for label in islice(cycle(labels), count)]
