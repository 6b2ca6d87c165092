"""LoRA's peak memory, accuracy and speed, in bf16 and in nf4. Memory is read from /proc, so it needs Linux."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from msgspec import structs

from benchmarks.context import SMOLLM, Context
from benchmarks.measuring import CPU_HAS_BF16, in_own_process, megabytes
from benchmarks.rank_job import TICKETS
from flagprompt import Callback, ClozeModel, Example, Task, Trainer, collate_strategy, fit, load_task
from flagprompt.cloze import Record
from flagprompt.methods.dry_run import estimate_memory
from flagprompt.models.quantization import peft
from flagprompt.utils.hub import fetch

LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
LLAMA_1B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}  # Llama 3.2's
_TINY_LLAMA = LLAMA_1B | {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 1024}
FORMS = {"bf16": {"precision": "bf16"}, "nf4": {"precision": "bf16", "quantization": "nf4"}}
_MOST_BYTES = {"bf16": 2.6, "nf4": 1.3}
_SHORT_ROWS = {"steps": 2, "batch_size": 8, "max_length": 32, "input_form": "cloze"}
_LORA = {"method": "finetune", "peft": "lora", "device": "cpu"}
_TIMED_BATCH, _TIMED_STEPS = 8, 4


def run(context: Context) -> None:
    context.run_parts({"memory": _memory, "accuracy": _accuracy, "speed": _speed})


def _memory(context: Context) -> None:
    """The whole job, with loading, the temperature and the saved run."""
    folder = context.scratch / "llama"
    parameters = in_own_process(_random_llama, folder, context.model(SMOLLM), context.size(LLAMA_1B, _TINY_LLAMA))
    for form, options in FORMS.items():
        libraries, peak = in_own_process(_train_briefly, folder, context.scratch / form, options, preloaded=False)
        title = f"{parameters / 1e9:.2f}B parameters in {form}: {peak / 1e9:.2f} GB above idle, in bytes a parameter"
        context.compare(title, peak / parameters, "{:.2f}", most=_MOST_BYTES[form])
        context.report("  with the import of peft and bitsandbytes too", f"{(peak + libraries) / parameters:.2f}")
        estimate = estimate_memory(*_short_job(), model=folder, **_LORA, **_SHORT_ROWS, **options).total
        context.compare(
            f"  the dry run's {estimate / 1e9:.2f} GB is off by", abs(estimate / peak - 1), "{:.0%}", most=0.2
        )


def _random_llama(folder: Path, tokenizer: str, shape: dict[str, Any]) -> int:
    """Write a checkpoint in bf16, and return its number of parameters."""
    with torch.device("meta"):
        network = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape)).bfloat16()
    network.to_empty(device="cpu").tie_weights()
    # Each matrix is a window on one long draw, which is much quicker than drawing them all.
    draw = torch.empty(max(each.numel() for each in network.parameters()) + 1000).normal_(0, 0.02).bfloat16()
    for start, each in enumerate(network.parameters()):
        each.data.copy_(draw[start:][: each.numel()].view_as(each) if each.dim() == 2 else 1)
    network.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(fetch(tokenizer).folder).save_pretrained(folder)
    return network.num_parameters()


def _short_job() -> tuple[Task, Sequence[Example]]:
    """Its answers have two tokens. With one, most of the memory-mapped output layer would be unread and uncounted."""
    task = load_task(TICKETS / "task.toml")
    verbalizer = {label: f"{label} talk" for label in task.labels}
    pvp = structs.replace(task.pvps[0], pattern="{text} {mask}", verbalizer=verbalizer)
    return structs.replace(task, pvps=(pvp,)), task.read(TICKETS / "train.csv")[:16]


def _train_briefly(folder: Path, out: Path, options: dict[str, Any]) -> tuple[float, float]:
    """The bytes that the adapters' libraries take, which an idle process has loaded, and the job's peak above that."""
    job, start = _short_job(), megabytes("VmRSS")
    peft()
    idle = megabytes("VmRSS")
    fit(*job, model=folder, save_dir=out, **_LORA, **_SHORT_ROWS, **options)
    return (idle - start) * 2**20, (megabytes() - idle) * 2**20


def _accuracy(context: Context) -> None:
    task, model = load_task(TICKETS / "task.toml"), context.model(SMOLLM)
    train, test = (task.read(TICKETS / f"{split}.csv")[: context.size(None, 8)] for split in ("train", "test"))
    for form, options in FORMS.items():
        frozen = fit(task, [], method="zero-shot", model=model, pattern=0, device="cpu", **options)
        tuned = fit(task, train, model=model, steps=context.size(None, 1), **_LORA, **options)
        before, after = (each.evaluate(test).metrics["accuracy"] for each in (frozen, tuned))
        title = f"SmolLM2-135M-Instruct in {form}, {len(test)} test tickets: zero-shot, then LoRA"
        context.report(title, f"{before:.1%}, then {after:.1%} after {tuned.training['kept_step']} steps")


def _speed(context: Context) -> None:
    """Both train the same adapter on the same tokens. Times are CPU seconds, so use one thread."""
    task, model = load_task("sst2"), ClozeModel.from_pretrained(context.model(SMOLLM), input_form="cloze")
    rows = context.read(task, "lm-bff/SST-2/16-13/train.tsv", _TIMED_BATCH * _TIMED_STEPS)
    strategy, clock = collate_strategy(task, model.tokenizer), _OwnClock()
    batch_size = len(rows) // _TIMED_STEPS
    trainer = Trainer(epochs=2, batch_size=batch_size, peft="lora", device="cpu", callbacks=[clock])
    trainer.train(model, rows, collate_fn=strategy)
    own = clock.second_epoch()
    context.report("LoRA on SmolLM2-135M-Instruct, SST-2: rows a CPU second", f"{len(rows) / own:.1f}")
    fastest, tuned = "auto" if CPU_HAS_BF16 else torch.float32, {"bf16": CPU_HAS_BF16, "is_tuned": True}
    set_ups = {
        "at its defaults, in the checkpoint's bf16": ("auto", {}, 2.0),
        "at its defaults, in fp32": (torch.float32, {}, 2.0),
        "tuned: the faster precision, by length, logits only at the answer": (fastest, tuned, None),
    }
    for name, (dtype, settings, least) in set_ups.items():
        theirs = _trainer_seconds(model.source.folder, strategy.encode(rows), batch_size, dtype, **settings)
        context.compare(f"against Trainer with peft {name}", theirs / own, least=least)


class _Clock:
    """Times a trainer's steps. The first epoch is left out, as it prepares a kernel for each shape of batch."""

    def __init__(self) -> None:
        self._times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._times.append(time.process_time())

    def second_epoch(self) -> float:
        return self._times[-1] - self._times[_TIMED_STEPS - 1]


class _OwnClock(_Clock, Callback):
    pass


class _TheirClock(_Clock, transformers.TrainerCallback):
    pass


def _trainer_seconds(
    folder: Path, records: Sequence[Record], batch_size: int, dtype: Any, is_tuned: bool = False, **settings: Any
) -> float:
    """The usual recipe: each row is followed by its answer, and the loss is the language model's on that answer."""
    network = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, use_kernels=False)
    network = peft().get_peft_model(network, peft().LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left" if is_tuned else "right")
    tokenizer.pad_token = tokenizer.eos_token
    answers = [record.answers[list(record.target).index(1)] for record in records]
    rows = [
        {"input_ids": [*record.before, *answer], "labels": [-100] * len(record.before) + [*answer]}
        for record, answer in zip(records, answers, strict=True)
    ]
    padded = collate = transformers.DataCollatorForTokenClassification(tokenizer)
    if is_tuned:
        kept = max(map(len, answers)) + 1
        settings["train_sampling_strategy"] = "group_by_length"

        def collate(rows: list[Any]) -> dict[str, Any]:
            batch = padded(rows)
            return {**batch, "labels": batch["labels"][:, -kept:], "logits_to_keep": kept}

    with tempfile.TemporaryDirectory() as out:
        usual = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "num_train_epochs": 2}
        arguments = transformers.TrainingArguments(out, per_device_train_batch_size=batch_size, **usual, **settings)
        trainer = transformers.Trainer(network, arguments, collate, rows, callbacks=[clock := _TheirClock()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return clock.second_epoch()
