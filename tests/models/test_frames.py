"""The tokens around an input and before an answer are those of a plain forward pass."""

import shutil

import numpy as np
import pytest
import torch

from flagprompt import ClozeModel, Example, PromptOptions, ScoringOptions, zero_shot
from reference import Reference, softmax
from samples import MULTI, probabilities, sentiment
from tiny import CAUSAL, SEQ2SEQ

RAW, FP32 = PromptOptions(calibrate=False), ScoringOptions(precision="fp32")
TEXTS = ["the film was good", "rain"]


def scored(folder, input_form="auto", pattern="{text} It was {mask}."):
    model = ClozeModel.from_pretrained(folder, input_form=input_form)
    return zero_shot(sentiment(pattern, MULTI), model, RAW, FP32)


def forward_pass(reference, text, before_answer):
    """Each label's probability when transformers itself makes the decoder's input from the labels."""
    tokenizer, scores = reference.tokenizer, []
    for answer in MULTI.values():
        labels = tokenizer(f"{before_answer} {answer}".strip())["input_ids"]
        own = tokenizer(f"{' ' * bool(before_answer)}{answer}", add_special_tokens=False)["input_ids"]
        end = max(index for index, token in enumerate(labels) if token == own[-1]) + 1
        if labels[0] == tokenizer.bos_token_id and "t5gemma" in reference.network.config.model_type:
            labels, end = labels[1:], end - 1  # its decoder starts from BOS, which is not predicted
        each = reference.decoded(torch.tensor(tokenizer(text)["input_ids"]), torch.tensor(labels))
        scores.append(float(each[end - len(own) : end].mean()))
    return softmax(scores)


@pytest.mark.parametrize("name", ["t5gemma", "mbart", "bart", "switch"])
def test_an_encoder_decoder_replies_as_in_a_plain_forward_pass(tiny, name):
    reference = Reference(tiny(name), SEQ2SEQ)
    options = "".join(f"\n- {answer}" for answer in MULTI.values())
    expected = np.concatenate([forward_pass(reference, f"{text} It was\nOPTIONS:{options}", "") for text in TEXTS])
    assert probabilities(scored(tiny(name), "instruction"), TEXTS) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("name", "blank"), [("t5gemma", "<extra_id_0>"), ("mbart", "<mask>")])
def test_an_encoder_decoder_fills_a_blank_as_in_a_plain_forward_pass(tiny, name, blank):
    reference = Reference(tiny(name), SEQ2SEQ)
    expected = [
        forward_pass(reference, f"{text} It was {blank} so", f"{text} It was" if name == "mbart" else blank)
        for text in TEXTS
    ]
    found = probabilities(scored(tiny(name), "cloze", "{text} It was {mask} so"), TEXTS)
    assert found == pytest.approx(np.concatenate(expected), abs=1e-4)


def with_template(base, folder, template):
    shutil.copytree(base, folder)
    (folder / "chat_template.jinja").write_text(template)
    return folder


def test_an_encoder_decoder_with_a_chat_template_is_asked_inside_it(tiny, tmp_path):
    predictor = scored(with_template(tiny("t5gemma"), tmp_path / "it", "<bos>you {{ messages[0].content }} Answer"))
    [record] = predictor.strategy.encode([Example({"text": "rain"})])
    tokens = predictor.model.tokenizer.tokens(record.before)
    assert (tokens[:3], tokens[-1]) == (["<bos>", "▁you", "▁rain"], "▁Answer")


TURN = "<|user|>{{ messages[0].content }}<|end|><|assistant|>"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TURN + "<think>\n\n", "<think>\n\n</think>\n\n"),
        (TURN + "<thought>", "<thought>\n</thought>\n\n"),
        (TURN + "{{ '<think>' if enable_thinking else '<think></think>' }}", "<think></think>"),
        (TURN + "<think>{% if messages[1] %}</think>{{ messages[1].content }}{% endif %}", "<think></think>"),
        (TURN + "{% if messages[1] %}final:{{ messages[1].content }}{% endif %}", "final:"),
        ("Use <think>" + TURN + "{% if messages[1] %} {{ messages[1].content }}{% endif %}", ""),
    ],
)
def test_answers_are_scored_after_the_reasoning(tiny, tmp_path, template, expected):
    folder = with_template(tiny("chat"), tmp_path / "chat", template)
    predictor, reference = scored(folder), Reference(folder, CAUSAL)
    [record] = predictor.strategy.encode([Example({"text": "rain"})])
    question, _, reply = reference.tokenizer.decode(record.before).partition("<|assistant|>")
    assert reply == expected
    prompt, scores = reference.tokenizer(f"{question}<|assistant|>{expected}")["input_ids"], []
    for answer in MULTI.values():
        ids = torch.tensor(prompt + reference.tokenizer(answer)["input_ids"])
        each = reference.network(ids[None]).logits[0].detach().log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        scores.append(float(each[len(prompt) - 1 :].mean()))
    assert probabilities(predictor, ["rain"]) == pytest.approx(softmax(scores), abs=1e-4)
