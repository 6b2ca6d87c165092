"""Scores from plain transformers, one whole sentence at a time, with none of the project's code."""

import numpy as np
import torch
import transformers


class Reference:
    def __init__(self, folder, auto_class):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        loader = getattr(transformers, auto_class)
        self.network = loader.from_pretrained(folder, dtype=torch.float32, use_kernels=False).eval()
        if getattr(self.network.config, "attn_logit_softcapping", None):
            self.network.set_attn_implementation("eager")  # no other applies the cap
        self.auto_class = auto_class

    def split(self, left, answer, right):
        """The filled-in sentence's encoding, and where the answer's tokens start and end in it."""
        encoded = self.tokenizer(f"{left} {answer}{right}", return_offsets_mapping=True, return_tensors="pt")
        offsets = encoded.pop("offset_mapping")[0].tolist()
        inside = [i for i, (_, end) in enumerate(offsets) if len(left) < end <= len(left) + 1 + len(answer)]
        if self.network.config.model_type == "distilbert":
            encoded.pop("token_type_ids", None)
        return encoded, inside[0], inside[-1] + 1

    @torch.no_grad()
    def token_scores(self, left, answer, right):
        """The log-probabilities of the answer's tokens, and the sum of those of any text that counts after it."""
        encoded, start, end = self.split(left, answer, right)
        ids = encoded["input_ids"][0].clone()
        if "Masked" in self.auto_class:
            encoded["input_ids"][0, start:end] = self.tokenizer.mask_token_id
            return self.network(**encoded).logits[0].log_softmax(-1)[range(start, end), ids[start:end]], 0.0
        if "Seq2Seq" not in self.auto_class:
            each = self.network(ids[None]).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
            return each[start - 1 : end - 1], float(each[end - 1 :].sum()) if right.strip(".") else 0.0
        is_bart = self.tokenizer.mask_token is not None
        blank = torch.tensor([self.tokenizer.convert_tokens_to_ids("<mask>" if is_bart else "<extra_id_0>")])
        labels = ids[:end] if is_bart else torch.cat([blank, ids[start:end]])
        return self.decoded(torch.cat([ids[:start], blank, ids[end:]]), labels)[start - end :], 0.0

    @torch.no_grad()
    def decoded(self, ids, labels):
        logits = self.network(input_ids=ids[None], labels=labels[None]).logits[0]
        return logits.log_softmax(-1)[range(len(labels)), labels]

    @torch.no_grad()
    def stepwise(self, left, answer, right):
        """The log-probabilities of the answer's tokens, when a masked model gets them surest first."""
        encoded, start, end = self.split(left, answer, right)
        ids, truth, found = encoded["input_ids"][0], encoded["input_ids"][0].clone(), []
        ids[start:end] = self.tokenizer.mask_token_id
        while masks := (ids == self.tokenizer.mask_token_id).nonzero()[:, 0].tolist():
            table = self.network(**encoded).logits[0].log_softmax(-1)
            surest = masks[table[masks, truth[masks]].argmax()]
            found.append(table[surest, truth[surest]])
            ids[surest] = truth[surest]
        return torch.stack(found)

    @torch.no_grad()
    def written(self, left, count, right):
        """What a masked model writes in so many masks, its surest token first, and the probability of that."""
        encoded = self.tokenizer(f"{left}{self.tokenizer.mask_token * count}{right}", return_tensors="pt")
        ids, probability = encoded["input_ids"][0], 1.0
        blank = (ids == self.tokenizer.mask_token_id).nonzero()[:, 0].tolist()
        masks = list(blank)
        while masks:
            shares, tokens = self.network(**encoded).logits[0].softmax(-1).max(-1)
            surest = masks.pop(shares[masks].argmax())
            ids[surest], probability = tokens[surest], probability * float(shares[surest])
        return self.tokenizer.decode(ids[blank], skip_special_tokens=True), probability

    def probabilities(self, left, answers, right, reduce=torch.mean):
        scores = [self.token_scores(left, answer, right) for answer in answers]
        return softmax([float(reduce(tokens)) + after for tokens, after in scores])


def softmax(scores):
    return torch.tensor(np.array(scores, dtype=float)).softmax(-1).numpy()
