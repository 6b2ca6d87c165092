"""Soft verbalizers: trained label vectors at the blank."""

import pytest
import torch
import transformers
from fitting import EXACT, ROWS, accuracy, train
from safetensors.torch import load_file, save_file

from flagprompt import FlagpromptError, PromptOptions, ScoringOptions, export_onnx, fit, load_run, load_task, zero_shot
from flagprompt.tasks.sampling import sample_rows
from samples import MULTI, choice_rows, choice_task, probabilities, sentiment

METHOD = "soft-verbalizer"


def untrained(model, task):
    predictor = train(model, METHOD, task, steps=1, lr=1e-30)
    predictor.temperature = None
    return predictor


@pytest.fixture
def biased_roberta(tiny, tmp_path):
    """A new model's output layer has a bias of zeros, which would hide a mistake in reading it."""
    network = transformers.AutoModelForMaskedLM.from_pretrained(tiny("roberta"))
    torch.nn.init.normal_(network.lm_head.bias)
    network.save_pretrained(tmp_path / "base")
    transformers.AutoTokenizer.from_pretrained(tiny("roberta")).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.mark.parametrize("fast_paths", ["1", "0"])
@pytest.mark.parametrize("name", ["albert", "gpt2", "t5", "flan", "glm", "bart", "deberta"])
def test_it_starts_as_the_cloze(tiny, monkeypatch, name, fast_paths):
    monkeypatch.setenv("FLAGPROMPT_FAST_PATHS", fast_paths)
    task = sentiment(verbalizer={"negative": ["terrible", "bad"], "positive": "great"})
    if name == "flan":  # its answer opens a text, where these words are one token too
        task = sentiment(list_options=False)
    cloze = zero_shot(task, tiny(name), PromptOptions(calibrate=False), EXACT)
    assert cloze.strategy.single_token
    soft = untrained(tiny(name), task)
    assert probabilities(soft, ROWS) == pytest.approx(probabilities(cloze, ROWS), abs=1e-5)


def test_scores_and_loss_follow_the_papers_formula(biased_roberta):
    """A softmax over each label's vector times the state at one mask. A vector starts as its tokens' mean."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(biased_roberta)
    network = transformers.AutoModelForMaskedLM.from_pretrained(biased_roberta, use_kernels=False).eval()
    words = [tokenizer(f" {phrase}", add_special_tokens=False)["input_ids"] for phrase in MULTI.values()]
    expected = []
    for row in ROWS:
        ids = tokenizer(f"{row.fields['text']} It was<mask>.", return_tensors="pt")["input_ids"]
        logits = network(ids).logits[ids == tokenizer.mask_token_id][0]  # linear in the output embeddings
        expected.append(torch.stack([logits[tokens].mean() for tokens in words]).softmax(0).detach())
    soft = untrained(biased_roberta, sentiment(verbalizer=MULTI))
    assert probabilities(soft, ROWS) == pytest.approx(torch.cat(expected).numpy(), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "peft"),
    [("roberta", None), ("llama", None), ("glm", None), ("glm", "lora"), ("bert", "p-tuning"), ("t5", "ia3")],
)
def test_the_vectors_are_trained_saved_and_resumed(tiny, tmp_path, name, peft):
    task, run = sentiment(verbalizer=MULTI), tmp_path / "run"
    given = {"steps": 6, "peft": peft, "save_interval": 4, "save_dir": run}
    start, whole = untrained(tiny(name), task), train(tiny(name), METHOD, task, **given)
    assert (whole.model.network.label_vectors.weight - start.model.network.label_vectors.weight).abs().max() > 1e-3
    expected = probabilities(whole, ROWS)
    load_run(run, EXACT).save(tmp_path / "copy")
    assert probabilities(load_run(tmp_path / "copy", EXACT), ROWS) == pytest.approx(expected, abs=1e-6)
    finished = train(tiny(name), METHOD, task, **given, resume=True)
    assert probabilities(finished, ROWS) == pytest.approx(expected, abs=1e-6)
    (run / "flagprompt.json").unlink()
    with pytest.raises(FlagpromptError, match="other settings"):
        train(tiny(name), "finetune", task, **given, resume=True)
    assert probabilities(train(tiny(name), METHOD, task, **given, resume=True), ROWS).tolist() == expected.tolist()


def test_it_learns_and_scores_in_every_precision(tiny, tmp_path):
    predictor = train(tiny("bert", False), METHOD, sentiment(verbalizer=MULTI), steps=60, save_dir=tmp_path)
    assert accuracy(predictor) == 1
    for precision in ("bf16", "int8"):
        assert accuracy(load_run(tmp_path, ScoringOptions(precision=precision, device="cpu"))) == 1


@pytest.mark.parametrize(
    ("name", "peft"),
    [("roberta", None), *(pytest.param(*each, marks=pytest.mark.slow) for each in [("gpt2", "lora"), ("t5", None)])],
)
def test_it_exports_even_with_label_words_of_several_tokens(tiny, tmp_path, name, peft):
    predictor = train(tiny(name), METHOD, sentiment(verbalizer=MULTI), peft=peft)
    export_onnx(predictor, tmp_path)
    assert probabilities(load_run(tmp_path), ROWS) == pytest.approx(probabilities(predictor, ROWS), abs=1e-4)


def test_regression_has_a_vector_for_each_end_of_its_range(tiny):
    task = load_task("stsb")
    rows = task.examples(
        [{"sentence1": "a cat", "sentence2": text, "label": label} for text, label in [("a cat", 5), ("rain", 0)]]
    )
    predictor = train(tiny("bert", False), METHOD, task, rows, steps=40)
    assert [each.label for each in predictor.predict(rows)] == pytest.approx([5, 0], abs=0.5)


def test_a_run_that_has_lost_its_vectors_is_refused(tiny, tmp_path):
    train(tiny("bert"), METHOD, save_dir=tmp_path)
    [path] = tmp_path.glob("model-*/model.safetensors")
    kept = {name: tensor.clone() for name, tensor in load_file(path).items() if "label_vectors" not in name}
    path.unlink()
    save_file(kept, path)
    with pytest.raises(FlagpromptError, match="missing, such as label_vectors"):
        load_run(tmp_path).predict(ROWS)


def test_what_it_cannot_read_is_refused(tiny):
    with pytest.raises(FlagpromptError, match="pick a pattern that ends with"):
        train(tiny("gpt2"), METHOD, sentiment("It was {mask}: {text}"))
    with pytest.raises(FlagpromptError, match="not for a choice task"):
        train(tiny("bert"), METHOD, choice_task(), choice_rows())
    with pytest.raises(FlagpromptError, match="no plain output layer"):
        train(tiny("mobilebert"), METHOD)


@pytest.mark.slow
def test_distilroberta_learns_sst2(data, all_threads):
    task = load_task("sst2")
    rows = task.read(data / "lm-bff/SST-2/16-13/train.tsv")
    predictor = fit(task, rows, method=METHOD, model="distilbert/distilroberta-base", steps=60, precision="fp32")
    assert accuracy(predictor, sample_rows(task.read(data / "glue/SST-2/dev.tsv"), 300)) > 0.81  # measured: 0.847
