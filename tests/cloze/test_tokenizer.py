import pytest
import transformers

import tiny as tiny_models
from flagprompt import (
    ClozeModel,
    Example,
    FlagpromptError,
    PromptOptions,
    TokenizerAdapter,
    Trainer,
    collate_strategy,
    load_run,
    load_task,
    zero_shot,
)
from flagprompt.cloze import COMMANDS
from samples import MULTI, OFFICIAL, TEXTS, probabilities, reviews, sentiment

KINDS = [
    "bert",
    "roberta",
    "albert",
    "gpt2",
    "llama",
    "chat",
    "t5",
    "flan",
    "glm",
    "bert-gpt2-tokenizer",
    "bert-bare",
    "llama-bare",
]


@pytest.mark.parametrize("name", KINDS)
def test_every_command_resolves_to_a_row_of_the_model(tiny, name):
    model = ClozeModel.from_pretrained(tiny(name))
    rows = model.network.get_input_embeddings().num_embeddings
    assert all(0 <= model.tokenizer.get_command(command).id < rows for command in COMMANDS)


def test_a_bare_sentencepiece_file_has_every_command(write):
    adapter = TokenizerAdapter.from_pretrained(write("words.model", tiny_models.bare_sentencepiece()))
    assert [adapter.get_command(name).origin for name in ("EOS", "CLS", "MASK")] == ["own", "equivalent", "alias"]
    assert all(adapter.get_command(name).id < len(adapter) for name in COMMANDS)
    assert adapter.decode(adapter.encode(["the film"])[0]) == "the film"


def test_only_a_token_that_must_be_fed_is_added(tiny):
    origins = {name: ClozeModel.from_pretrained(tiny(name)).tokenizer.get_command("MASK") for name in KINDS}
    assert origins["bert"].origin == "own"
    assert (origins["t5"].origin, origins["t5"].token) == ("equivalent", "<extra_id_0>")
    assert origins["gpt2"].origin == origins["llama-bare"].origin == "alias"
    assert origins["bert-bare"].origin == origins["bert-gpt2-tokenizer"].origin == "added"


def test_an_unknown_command_is_not_a_key_error():
    with pytest.raises(FlagpromptError, match="did you mean 'MASK'"):
        TokenizerAdapter(tiny_models.gpt2_bpe()).get_command("MASKK")


@pytest.mark.parametrize("name", ["gpt2", "glm", "bert-gpt2-tokenizer"])
def test_qqp_trains_with_a_gpt2_style_tokenizer(tiny, write, name):
    """Elsewhere this ends in KeyError: 'MASK'."""
    task, model = load_task("qqp"), ClozeModel.from_pretrained(tiny(name))
    rows = task.read(write("train.tsv", OFFICIAL["qqp"][1]))
    trainer = Trainer(epochs=15, batch_size=1, lr=3e-3)
    predictor = trainer.train(model, rows, collate_fn=collate_strategy(task, model.tokenizer, pattern=0))
    assert predictor.evaluate(rows).metrics == {"accuracy": 1.0, "f1": 1.0}


def test_qqp_encodes_with_the_real_gpt2_tokenizer(write):
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        ClozeModel.from_pretrained("distilbert/distilgpt2").source.folder
    )
    adapter, task = TokenizerAdapter(tokenizer), load_task("qqp")
    record = collate_strategy(task, adapter).encode(task.read(write("train.tsv", OFFICIAL["qqp"][1])))[1]
    assert adapter.get_command("MASK").id == 50256
    assert adapter.decode(record.before) == "Why? Do you mean How?"
    assert record.answers == ((1400,), (3363,))  # " No" and " Yes"
    assert len(tokenizer) == 50257


@pytest.mark.parametrize("name", ["bert-gpt2-tokenizer", "bert-bare"])
def test_an_added_token_is_in_no_softmax_and_keeps_its_id(tiny, tmp_path, name):
    model = ClozeModel.from_pretrained(tiny(name))
    mask, task = model.tokenizer.get_command("MASK"), sentiment(verbalizer=MULTI)
    strategy = collate_strategy(task, model.tokenizer)
    predictor = Trainer(steps=2, save_dir=tmp_path).train(model, reviews(), collate_fn=strategy)
    reloaded = load_run(tmp_path)
    assert reloaded.model.tokenizer.get_command("MASK") == mask
    assert probabilities(reloaded, TEXTS) == pytest.approx(probabilities(predictor, TEXTS), abs=1e-6)

    before = model(strategy(reviews())).scores
    model.network.get_output_embeddings().bias.data[mask.id] += 100
    assert model(strategy(reviews())).scores.equal(before)


def test_added_rows_are_the_same_on_every_load(tiny):
    first, second = (zero_shot(sentiment(), tiny("bert-bare"), PromptOptions(calibrate=False)) for _ in range(2))
    assert probabilities(first, TEXTS).tolist() == probabilities(second, TEXTS).tolist()


@pytest.mark.parametrize("name", KINDS)
def test_command_tokens_in_a_text_stay_text(tiny, name):
    tokenizer = ClozeModel.from_pretrained(tiny(name)).tokenizer
    strategy = collate_strategy(sentiment(), tokenizer)
    text = "<mask> [MASK] </s> [SEP] <extra_id_0> <|endoftext|> <|end|> <|user|> {mask} {text} {{ }"
    plain, tricky = strategy.encode([Example({"text": "okay"}), Example({"text": text})])

    def commands(record):
        return [token for token in record.before + record.after if token in tokenizer.vocabulary.reserved]

    assert commands(tricky) == commands(plain)
    assert text.lower().replace(" ", "") in tokenizer.decode(tricky.before).lower().replace(" ", "")


def test_a_tokenizer_can_come_from_another_file(tiny, write):
    path = write("words.model", tiny_models.bare_sentencepiece())
    model = ClozeModel.from_pretrained(tiny("gpt2"), tokenizer=path)
    assert model.tokenizer.get_command("EOS").token == "</s>"
    assert probabilities(zero_shot(sentiment(), model), TEXTS).sum() == pytest.approx(len(TEXTS))
