import json

import pytest
import torch
import transformers

import tiny as tiny_models
from flagprompt import (
    PVP,
    Choice,
    ClozeModel,
    Example,
    FlagpromptError,
    Task,
    Trainer,
    collate_strategy,
    fit,
    load_run,
    zero_shot,
)
from flagprompt.cloze import Record
from samples import MULTI, TEXTS, probabilities, reviews, sentiment


def test_tokens_and_per_token_scores_match_the_reference(data):
    model = ClozeModel.from_pretrained(data / "glm/glm-tiny")
    task = Task(name="golden", kind="choice", fields=("before", "after"), choices=("answers",))
    strategy = collate_strategy(task, model.tokenizer, PVP("{before}{mask}{after}", score="sum"))
    cases = json.loads((data / "glm/golden.json").read_text())["cases"]
    assert len(cases) > 3
    for case in cases:
        before, _, after = case["context"].partition("[MASK]")
        [record] = strategy.encode([Example({"before": before, "after": after}, choices=(Choice("x", 0),))])
        assert [*record.before, model.tokenizer.get_command("MASK").id, *record.after] == case["input_ids"], case[
            "name"
        ]

        # Every beginning of every answer, all behind the one context.
        answers = case["answers"]
        assert model.tokenizer.encode([answer["text"] for answer in answers]) == [answer["ids"] for answer in answers]
        beginnings = tuple(tuple(each["ids"][: end + 1]) for each in answers for end in range(len(each["ids"])))
        with torch.no_grad():
            sums = model(strategy.batch([Record(record.before, record.after, beginnings, (), 0, None)])).scores[0]
        for answer, own in zip(answers, sums.split([len(answer["ids"]) for answer in answers]), strict=True):
            assert own.diff(prepend=torch.zeros(1)).tolist() == pytest.approx(answer["token_logprobs"], abs=1e-4)


def test_single_token_scores_agree_with_whole_vocabulary_ones(tiny):
    model = ClozeModel.from_pretrained(tiny("glm"))
    batch = collate_strategy(sentiment(), model.tokenizer)(reviews())
    whole = collate_strategy(sentiment(verbalizer=MULTI), model.tokenizer).batch(batch.records)
    assert (batch.single_token, whole.single_token) == (True, False)
    torch.testing.assert_close(model(batch).scores.softmax(-1), model(whole).scores.softmax(-1))


def test_the_context_has_no_space_before_its_mask(tiny):
    tokenizer = ClozeModel.from_pretrained(tiny("glm")).tokenizer
    [record] = collate_strategy(sentiment("{text}\n{mask} so"), tokenizer).encode([Example({"text": "so good"})])
    assert (
        tokenizer.decode([*record.before, *record.answers[0], *record.after]) == "[CLS]so good terrible so<|endoftext|>"
    )


def test_a_prefix_on_the_tensors_names_changes_nothing(tiny, tmp_path):
    prefixed = zero_shot(sentiment(), tiny_models.build_glm(tmp_path, prefix="glm."))
    assert probabilities(prefixed, TEXTS).tolist() == probabilities(zero_shot(sentiment(), tiny("glm")), TEXTS).tolist()


def test_a_trained_glm_reloads(tiny, tmp_path):
    model = ClozeModel.from_pretrained(tiny("glm"))
    strategy = collate_strategy(sentiment(verbalizer=MULTI), model.tokenizer)
    predictor = Trainer(steps=2, lr=1e-2, save_dir=tmp_path).train(model, reviews(), collate_fn=strategy)
    assert load_run(tmp_path).model.family.name == "glm"
    assert probabilities(load_run(tmp_path), TEXTS) == pytest.approx(probabilities(predictor, TEXTS), abs=1e-6)


def test_the_chinese_models_tokenize_each_piece_on_its_own(tmp_path):
    folder = tiny_models.build_glm(tmp_path)
    (folder / "cog-pretrain.model").write_bytes(tiny_models.bare_sentencepiece())
    added = ["<|endoftext|>", "[CLS]", "[MASK]", "<|startofpiece|>"]
    (folder / "added_tokens.json").write_text(json.dumps({token: 260 + n for n, token in enumerate(added)}))
    task = sentiment("{text}这是{mask}新闻", {"a": "体育", "b": "财经"})
    predictor = zero_shot(task, folder)
    [record], tokenizer = predictor.strategy.encode([Example({"text": "今天"})]), predictor.model.tokenizer
    assert (
        "".join(tokenizer.tokens([*record.before, *record.answers[0], *record.after]))
        == "[CLS]▁今天这是▁体育▁新闻<|endoftext|>"
    )
    assert probabilities(predictor, ["今天"]).sum() == pytest.approx(1)


def test_glm_4_is_still_a_left_to_right_model(tmp_path):
    tiny_models.gpt2_bpe().save_pretrained(tmp_path)
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "head_dim": 8,
    }
    transformers.GlmForCausalLM(transformers.GlmConfig(vocab_size=400, pad_token_id=0, **sizes)).save_pretrained(
        tmp_path
    )
    assert ClozeModel.from_pretrained(tmp_path).family.name == "causal"


def test_what_glm_cannot_do_is_an_error(tiny, tmp_path):
    with pytest.raises(FlagpromptError, match="take no classification head"):
        fit(sentiment(), reviews(), method="supervised", model=tiny("glm"))
    folder = tiny_models.build_glm(tmp_path)
    tensors = torch.load(folder / "pytorch_model.bin")
    del tensors["transformer.layers.1.attention.dense.bias"]
    torch.save(tensors, folder / "pytorch_model.bin")
    with pytest.raises(FlagpromptError, match="weights are partial"):
        zero_shot(sentiment(), folder)
    (folder / "added_tokens.json").unlink()
    with pytest.raises(FlagpromptError, match=r"added_tokens\.json is missing"):
        ClozeModel.from_pretrained(folder)
