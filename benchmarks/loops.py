"""The plain transformers loops that flagprompt is timed against."""

import tempfile

import torch
import transformers

from flagprompt.models.hardware import has_bf16


class PetStyle:
    """fp32, file order, padded to 256, and logits over the whole vocabulary at every position."""

    def __init__(self, folder, records, device="cpu"):
        self.network = transformers.AutoModelForMaskedLM.from_pretrained(folder, use_kernels=False).to(device)
        self.tokenizer, self.device = transformers.AutoTokenizer.from_pretrained(folder), device
        self.rows = [[*record.before, self.tokenizer.mask_token_id, *record.after] for record in records]
        self.answers = [answer[0] for answer in records[0].answers]
        self.targets = torch.tensor([record.target for record in records], device=device)
        self.optimizer = torch.optim.AdamW(self.network.parameters(), lr=1e-5, foreach=False)

    def pad(self, rows):
        return self.tokenizer.pad({"input_ids": rows}, padding="max_length", max_length=256, return_tensors="pt")

    def scores(self, indices):
        inputs = self.pad([self.rows[index] for index in indices]).to(self.device)
        return self.network(**inputs).logits[inputs["input_ids"] == self.tokenizer.mask_token_id][:, self.answers]

    @torch.no_grad()
    def score(self, indices):
        self.network.eval()
        return [self.scores(indices[start : start + 8]).tolist() for start in range(0, len(indices), 8)]

    def step(self, indices):
        self.network.train()
        for start in range(0, len(indices), 4):
            part = list(indices[start : start + 4])
            (torch.nn.functional.cross_entropy(self.scores(part).float(), self.targets[part]) / 4).backward()
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()


class Careful(PetStyle):
    """The same in bf16 where there is that, sorted by length, and padded only to each batch's longest row."""

    def pad(self, rows):
        return self.tokenizer.pad({"input_ids": rows}, return_tensors="pt")

    def scores(self, indices):
        with torch.autocast(self.device, torch.bfloat16, has_bf16(torch.device(self.device))):
            return super().scores(indices)

    def score(self, indices):
        return super().score(sorted(indices, key=lambda index: len(self.rows[index])))

    def step(self, indices):
        super().step(sorted(indices, key=lambda index: len(self.rows[index])))


def trainer_seconds(folder, records, **settings):
    """One pass of transformers' Trainer over the rows, with dynamic padding and a label at the mask."""
    loop = PetStyle(folder, records)
    answers = [loop.answers[index] for index in loop.targets.argmax(1)]
    rows = [
        {"input_ids": ids, "labels": [answer if token == loop.tokenizer.mask_token_id else -100 for token in ids]}
        for ids, answer in zip(loop.rows, answers, strict=True)
    ]
    with tempfile.TemporaryDirectory() as out:
        quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        arguments = transformers.TrainingArguments(out, num_train_epochs=1, **quiet, **settings)
        padding = transformers.DataCollatorForTokenClassification(loop.tokenizer)
        trainer = transformers.Trainer(loop.network, arguments, padding, rows)
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer.train().metrics["train_runtime"]
