"""ClozeModel: a language model that scores how well each answer fills a blank."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, get_args

import torch
from torch import Tensor, nn

from flagprompt.cloze import Batch, Record
from flagprompt.cloze.records import sent
from flagprompt.errors import FlagpromptError, located, unknown
from flagprompt.models.base import ClozeOutput, Model, TokenScores
from flagprompt.models.families import find_family
from flagprompt.models.families.layout import Layout, Shape, Slot
from flagprompt.models.fastpaths import readout
from flagprompt.models.fastpaths.prefix_cache import Prefix
from flagprompt.models.fastpaths.readout import Readout
from flagprompt.models.loading import check_files
from flagprompt.options import FormName
from flagprompt.utils.hub import fetch

_OTHER_HEADS = ("Classification", "ForQuestionAnswering", "ForMultipleChoice")
_SHORTEST_PREFIX = 8  # tokens; a shorter one is not worth caching


class ClozeModel(Model):
    """A pretrained language model that scores how well each answer fills a blank.

    It is a `torch.nn.Module` with one interface for masked, left-to-right, encoder-decoder and GLM models. `fit` builds
    one for you. Use it directly to write your own training script or objective.

    Attributes:
        tokenizer: The model's `TokenizerAdapter`, to pass to `collate_strategy`.

    Examples:
        >>> from flagprompt import Example, collate_strategy, load_task
        >>> model = ClozeModel.from_pretrained("FacebookAI/roberta-base")
        >>> collate = collate_strategy(load_task("examples/tickets/task.toml"), model.tokenizer)
        >>> batch = collate([Example({"text": "It never came."}), Example({"text": "Thank you!"})])
        >>> batch.label_scores(model(batch).scores).shape  # two examples, four labels
        torch.Size([2, 4])
    """

    kind = "cloze"

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path,
        *,
        revision: str | None = None,
        tokenizer: str | Path | None = None,
        input_form: FormName = "auto",
    ) -> Self:
        """Read a model's config and tokenizer. Its weights are loaded when they are first needed.

        Args:
            name: A hub name or a folder.
            revision: A branch, tag or commit on the hub.
            tokenizer: A hub name, folder or SentencePiece file to use in place of the model's own tokenizer.
            input_form: `cloze` gives the model the text with its blank, and `instruction` asks it about that text.
                `auto` picks `instruction` for a model that looks instruction-tuned.

        Returns:
            The model, in evaluation mode.

        Raises:
            FlagpromptError: If the model can't be found, has no language-model head, or can't take that input form.
        """
        if input_form not in get_args(FormName):
            raise unknown("input form", input_form, get_args(FormName))
        with located(name):
            source = fetch(name, revision)
            check_files(source.folder)
            family = find_family(source.folder)
            for architecture in family.config.architectures or []:
                if architecture.endswith(_OTHER_HEADS):
                    raise FlagpromptError(f"it is a {architecture}, with no language-model head to fill a blank")
            if family.name == "causal" and _is_bidirectional(family.config.get_text_config()):
                raise FlagpromptError("its config turns on bidirectional attention, so it would see its own answers")
            if tokenizer is None:
                return cls(source, family, family.tokenizer(source.name, source.folder, input_form))
        with located(tokenizer):
            path = Path(tokenizer) if Path(tokenizer).is_file() else fetch(tokenizer, weights=False).folder
            # With another tokenizer, the hub's name no longer describes the model.
            model = cls(source._replace(revision=None), family, family.tokenizer(source.name, path, input_form))
            model.tokenizer_path = path.resolve()
            return model

    def _load(self) -> nn.Module:
        network = self.family.load(self.source.folder)
        self._fit_embeddings(network)
        return network

    def shape(self, batch: Batch, record: Record) -> Shape:
        shared = self._prefix_length(batch, [record])
        shape = self.family.shape(_as_laid_out(record, batch, shared))
        # Each row holds a copy of the prefix's keys and values, for one layer at a time.
        return shape._replace(length=shape.length + shared // 8) if shared else shape

    def _prefix_length(self, batch: Batch, records: Sequence[Record]) -> int:
        """How many of each record's first tokens will come from the prefix cache."""
        is_worth_it = batch.shared >= _SHORTEST_PREFIX and not (torch.is_grad_enabled() or self.training)
        is_shared = is_worth_it and self.family.can_share_prefix and all(map(self.family.can_follow_prefix, records))
        return batch.shared if is_shared else 0

    def forward(self, batch: Batch, states: bool = False, logits_at: Sequence[tuple[int, int]] = ()) -> ClozeOutput:
        """Score every answer of every record.

        Args:
            batch: What a collate strategy made of some examples.
            states: Whether to return the last hidden state at each blank too.
            logits_at: Pairs of an example's index and an offset, at which to return logits over the whole vocabulary.
                Offset 0 predicts the blank's first token, -1 the token before it, and so on.

        Returns:
            An output whose `scores` are [examples, answers]. `batch.label_scores` turns them into [examples, labels].
            If they were asked for, its `states` are [examples, width] and its `logits` are [pairs, vocabulary].
        """
        if not (batch.single_token or states or logits_at or self.training):
            with torch.no_grad():
                rescored = self.family.rescore(batch, self.tokenizer, lambda *asked: self._logits(*asked)[0])
            if rescored is not None:
                return ClozeOutput.of(batch, rescored.to(self.hardware.device))

        shared = 0 if logits_at else self._prefix_length(batch, batch.records)
        lay_out = self.family.lay_out if torch.is_grad_enabled() else self.family.lay_out_to_score
        layout = lay_out(batch.of(_as_laid_out(record, batch, shared) for record in batch.records), self.tokenizer)
        layout.prefix = batch.records[0].before[:shared]
        extra_slots = [(layout.blanks[example][0], layout.blanks[example][1] + offset) for example, offset in logits_at]
        if any(column < 0 for _, column in extra_slots):
            raise FlagpromptError("logits_at asks for a position before the first that this model predicts")
        count, token_scores = len(batch), None
        if batch.single_token:
            tokens = self._tensor([answer[0] for answer in batch.records[0].answers])
            logits, read = self._logits(layout, layout.blanks + extra_slots, None if extra_slots else tokens)
            scores = logits[:count, tokens] if extra_slots else logits
        else:
            values, logits, read = self._term_values(layout, layout.blanks + extra_slots)
            token_scores = TokenScores(values, layout.terms)
            examples, answers, _, _, weights = zip(*layout.terms, strict=True)
            scores = values.new_zeros(count, max(answers) + 1)
            where = (self._tensor(examples), self._tensor(answers))
            scores = scores.index_put(where, values * self._tensor(weights), accumulate=True)
        if states and read.states is None:
            raise FlagpromptError(f"models of the type {self.family.config.model_type} don't give their states")
        return ClozeOutput.of(
            batch,
            scores,
            states=read.states[:count] if states and read.states is not None else None,
            token_scores=token_scores,
            context=read.context if states else None,
            logits=logits[count : count + len(extra_slots)] if extra_slots else None,
        )

    def _term_values(self, layout: Layout, first: list[Slot]) -> tuple[Tensor, Tensor, Readout]:
        """One pass: the [terms] log-probabilities, the [slots, vocabulary] logits, and the readout.

        The slots start with `first`, in that order, and go on with the terms' others.
        """
        slots = first + sorted({term.slot for term in layout.terms}.difference(first))
        logits, read = self._logits(layout, slots)
        index_of = {slot: index for index, slot in enumerate(slots)}
        rows = self._tensor([index_of[term.slot] for term in layout.terms])
        tokens = self._tensor([term.token for term in layout.terms])
        return logits.log_softmax(-1)[rows, tokens], logits, read

    def _logits(self, layout: Layout, slots: list[Slot], tokens: Tensor | None = None) -> tuple[Tensor, Readout]:
        inputs = {name: sent(tensor, self.hardware.device) for name, tensor in layout.inputs.items()}
        inputs |= {name: each.to(self.hardware.dtype) for name, each in inputs.items() if each.is_floating_point()}
        if layout.prefix:
            inputs = self.cached(tuple(layout.prefix), lambda: self._read_prefix(layout.prefix)).in_front_of(inputs)
        return self.read(inputs, self._tensor(slots), tokens)

    def _read_prefix(self, ids: list[int]) -> Prefix:
        """Fill a key-value cache with the tokens that open every row."""
        prefix = Prefix(len(ids), self.network)
        inputs = {"input_ids": self._tensor([ids]), "attention_mask": self._tensor([[1] * len(ids)])}
        self.read(inputs | {prefix.argument: prefix}, self._tensor([(0, 0)]), self._tensor([0]))
        prefix.is_read = True
        return prefix

    def _tensor(self, values: Sequence[Any]) -> Tensor:
        return sent(torch.tensor(values), self.hardware.device)

    def read(self, inputs: dict[str, Tensor], slots: Tensor, tokens: Tensor | None) -> tuple[Tensor, Readout]:
        """Run the network on tensors that a family laid out.

        Args:
            inputs: The network's inputs, on its device.
            slots: [slots, 2], the row and column of each position to read.
            tokens: [tokens] ids, or None for the whole vocabulary.

        Returns:
            The [slots, tokens] logits in fp32, and a readout that has the slots' states if the output layer is linear.
        """
        network, request = self.network, self._request(inputs, slots, tokens)
        with readout.reading(request):
            logits = self._run(lambda: self.family.logits(network, inputs))
        if request.is_gathered:
            logits = logits[0].float()
        else:
            logits, request.tokens = request.at_slots(logits).float(), None
        if tokens is not None:
            return (logits[:, tokens] if request.tokens is None else logits), request
        if self.tokenizer.added:
            logits = logits.index_fill(1, self._tensor(list(self.tokenizer.added)), -torch.inf)
        return logits, request

    def _request(self, inputs: dict[str, Tensor], slots: Tensor, tokens: Tensor | None) -> Readout:
        is_plain = self.family.config.model_type in self.family.plain_output_types
        return Readout(slots, tokens if is_plain else None, inputs.get("decoder_positions"))


def _is_bidirectional(config: Any) -> bool:
    is_set = getattr(config, "use_bidirectional_attention", False) in (True, "all")
    return is_set or getattr(config, "is_causal", True) is False


def _as_laid_out(record: Record, batch: Batch, shared: int) -> Record:
    """A record without its cached prefix. Single-token answers share one slot, so only the first is kept."""
    answers = record.answers[:1] if batch.single_token else record.answers
    return replace(record, before=record.before[shared:], answers=answers)
