"""The plain transformers loops that flagprompt is timed against. They read the same tokens as it does."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.measuring import seconds
from flagprompt.models.hardware import has_bf16

MAX_LENGTH, TRAINING_BATCH = 256, 16


class PetStyleLoop:
    """fp32 in file order, padded to 256 tokens, with logits over the whole vocabulary at every position."""

    def __init__(self, folder: Path, records: Sequence[Any], device: str = "cpu") -> None:
        self.network = transformers.AutoModelForMaskedLM.from_pretrained(folder, use_kernels=False).to(device)
        self.tokenizer, self.device = transformers.AutoTokenizer.from_pretrained(folder), device
        self.rows = [[*record.before, self.tokenizer.mask_token_id, *record.after] for record in records]
        self.answers = [answer[0] for answer in records[0].answers]
        self.targets = torch.tensor([record.target for record in records], device=device)  # [rows, labels]
        self.optimizer = torch.optim.AdamW(self.network.parameters(), lr=1e-5, foreach=False)

    def pad(self, rows: list[list[int]]) -> Any:
        return self.tokenizer.pad({"input_ids": rows}, padding="max_length", max_length=MAX_LENGTH, return_tensors="pt")

    def logits(self, indices: Sequence[int]) -> torch.Tensor:  # [indices, labels]
        inputs = self.pad([self.rows[index] for index in indices]).to(self.device)
        return self.network(**inputs).logits[inputs["input_ids"] == self.tokenizer.mask_token_id][:, self.answers]

    @torch.no_grad()
    def score(self, indices: Sequence[int]) -> list[Any]:
        self.network.eval()
        return [self.logits(indices[start : start + 8]).tolist() for start in range(0, len(indices), 8)]

    def step(self, indices: Sequence[int]) -> None:
        self.network.train()
        for start in range(0, len(indices), 4):
            part = list(indices[start : start + 4])
            (torch.nn.functional.cross_entropy(self.logits(part).float(), self.targets[part]) / 4).backward()
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def seconds_to_score_a_row(self, most_rows: int | None = None) -> float:
        indices = range(len(self.rows))[:most_rows]
        self.score(range(1))
        return seconds(self.score, indices) / len(indices)

    def seconds_to_train_on_a_row(self) -> float:
        indices = range(len(self.rows))[:TRAINING_BATCH]
        return seconds(self.step, indices) / len(indices)


class CarefulLoop(PetStyleLoop):
    """The same in bf16 where the device has it, sorted by length, and padded only to each batch's longest row."""

    def pad(self, rows: list[list[int]]) -> Any:
        return self.tokenizer.pad({"input_ids": rows}, return_tensors="pt")

    def logits(self, indices: Sequence[int]) -> torch.Tensor:
        with torch.autocast(self.device, torch.bfloat16, has_bf16(torch.device(self.device))):
            return super().logits(indices)

    def score(self, indices: Sequence[int]) -> list[Any]:
        return super().score(sorted(indices, key=lambda index: len(self.rows[index])))

    def step(self, indices: Sequence[int]) -> None:
        super().step(sorted(indices, key=lambda index: len(self.rows[index])))


def trainer_seconds(folder: Path, records: Sequence[Any], **settings: Any) -> float:
    """The training time of transformers' Trainer, with dynamic padding and a label at the mask."""
    loop = PetStyleLoop(folder, records)
    answers = [loop.answers[index] for index in loop.targets.argmax(1)]
    rows = [
        {"input_ids": ids, "labels": [answer if token == loop.tokenizer.mask_token_id else -100 for token in ids]}
        for ids, answer in zip(loop.rows, answers, strict=True)
    ]
    multiple = None if settings.get("use_cpu", True) else 8  # which a GPU's tensor cores prefer
    padding = transformers.DataCollatorForTokenClassification(loop.tokenizer, pad_to_multiple_of=multiple)
    with _trainer(loop, settings, data_collator=padding, train_dataset=rows) as trainer:
        return trainer.train().metrics["train_runtime"]


def trainer_seconds_to_score(folder: Path, records: Sequence[Any], **settings: Any) -> float:
    """The time to tokenize the rows, sort them by length and get the answers' logits from `Trainer.predict`."""
    loop = PetStyleLoop(folder, records)
    tokenizer, texts = loop.tokenizer, loop.tokenizer.batch_decode([row[1:-1] for row in loop.rows])

    def score() -> None:
        rows = sorted(tokenizer(texts)["input_ids"], key=len, reverse=True)
        trainer.predict([{"input_ids": ids, "labels": ids.index(tokenizer.mask_token_id)} for ids in rows])

    # The labels are the masks' columns, so that no loss is computed and only the answers' logits are kept.
    parts = {
        "data_collator": transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8),
        "compute_loss_func": lambda outputs, *_, **__: outputs.logits.new_zeros(()),
        "preprocess_logits_for_metrics": lambda logits, columns: logits[range(len(logits)), columns][:, loop.answers],
    }
    with _trainer(loop, settings, **parts) as trainer:
        return seconds(score, repeats=2)


@contextmanager
def _trainer(loop: PetStyleLoop, settings: dict[str, Any], **parts: Any) -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as out:
        usual = {"num_train_epochs": 1, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        trainer = transformers.Trainer(loop.network, transformers.TrainingArguments(out, **usual | settings), **parts)
        trainer.remove_callback(transformers.PrinterCallback)
        yield trainer
