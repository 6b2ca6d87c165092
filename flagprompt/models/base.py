"""`Model`: what all models share, which is lazy loading, placement on a device, adapters and saving."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from flagprompt.cloze import Batch, Record, TokenizerAdapter
from flagprompt.cloze.records import padded
from flagprompt.errors import FlagpromptError, located
from flagprompt.models import fastpaths
from flagprompt.models.adapter_files import read_adapter, tensor_files, write_adapter
from flagprompt.models.adapters import attach, merge, peft_config, trained_parameters
from flagprompt.models.checksums import fingerprint, sampled_fingerprint
from flagprompt.models.families import find_family
from flagprompt.models.families.family import Family
from flagprompt.models.families.layout import Shape, Term
from flagprompt.models.fastpaths import readout
from flagprompt.models.hardware import Hardware
from flagprompt.models.loading import quietly, save_network
from flagprompt.models.quantization import is_saved_in_nf4
from flagprompt.options import Adapter
from flagprompt.utils.encoder_config import network_folder
from flagprompt.utils.hub import Source
from flagprompt.utils.memory import release

_MOST_CACHED = 8
_PEFT_TASKS = {"head": "SEQ_CLS", "causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}  # by a model's kind or family


class TokenScores(NamedTuple):
    values: Tensor  # [terms]: log-probabilities over the whole vocabulary
    terms: list[Term]  # which example, answer and token each belongs to


@dataclass
class ClozeOutput:
    """What a forward pass returns. Only `scores` and `valid` are always there."""

    scores: Tensor  # [examples, answers] in fp32; -inf where not valid
    valid: Tensor  # [examples, answers]; False past the end of an example's answers
    states: Tensor | None = None  # [examples, width]: the last hidden state at the blank
    logits: Tensor | None = None  # [positions, vocabulary]: at the positions in `logits_at`
    token_scores: TokenScores | None = None  # unless the batch is single-token
    context: Tensor | None = None  # [examples, width]: the mean of an encoder's states; it comes with `states`

    @classmethod
    def of(cls, batch: Batch, scores: Tensor, **extras: Any) -> ClozeOutput:
        valid = padded([[True] * len(record.answers) for record in batch.records], False, scores.device)
        return cls(scores.masked_fill(~valid, -torch.inf), valid, **extras)


class Placement(Protocol):
    """Manages weights that are sharded over ranks. Every forward pass goes through its `run`."""

    def run(self, work: Callable[[], Tensor]) -> Tensor: ...


class Model(nn.Module, ABC):
    """A transformers model, called its *network*, with its tokenizer and its family.

    The weights load lazily. So bad input fails before they are read, and an engine can shard them as it reads them.
    """

    kind: ClassVar[str]  # its name in a run folder
    added_modules: ClassVar[tuple[str, ...]] = ()  # that `_load` adds to the network, and any adapter trains
    _saved_as: str | None = None  # `trained_as` of the weights in the files that it reads from

    def __init__(self, source: Source, family: Family, tokenizer: TokenizerAdapter) -> None:
        super().__init__()
        self.source, self.family, self.tokenizer = source, family, tokenizer
        self.tokenizer_path: Path | None = None  # if the tokenizer is not the checkpoint's own
        self.hardware = Hardware(torch.device("cpu"), "fp32")
        self.trained_as: str | None = None  # identifies the training, if any, that has changed the weights
        self.placement: Placement | None = None
        self.adapter: Adapter | None = None
        self._adapter_folder: Path | None = None
        self._adapter_weights: dict[str, nn.Parameter] = {}  # they outlive the frozen weights that are under them
        self._network: Any = None
        # Trained weights that no file holds, while a copy is quantized or spread. A tuple, so as not to be a submodule.
        self._unsaved: tuple[nn.Module, ...] = ()
        self._cache: dict[Hashable, tuple[list[int], Any]] = {}
        self._is_whole = True  # False if the network in memory is a shard, or was cast to a lower precision
        self._is_placed = False  # whether `materialize` has put it on `hardware`
        self.eval()

    @abstractmethod
    def _load(self) -> nn.Module:
        """Read the network from its files, with no patches and no adapter."""

    @abstractmethod
    def forward(self, batch: Batch, states: bool = False) -> ClozeOutput:
        """Score every answer of every record. With `states`, also return the hidden states."""

    @abstractmethod
    def shape(self, batch: Batch, record: Record) -> Shape:
        """The rows and columns that a record would take up in this batch, for planning batches."""

    @property
    def network(self) -> Any:
        """The transformers model. The first use loads its weights."""
        if self._network is None or not (self._is_placed or self.placement):
            self.materialize(self.hardware, trainable=True)
        return self._network

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle leaves frozen weights in their files."""
        state = super().__getstate__() | {"_cache": {}}
        if self.trained_as and self.adapter is None and not self._unsaved:
            return state
        return state | {"_modules": {}, "_network": None, "placement": None}

    def train(self, mode: bool = True) -> Self:
        self._cache = {}
        return super().train(mode)

    @property
    def checksum(self) -> str:
        """A hash of the files and of any training or adapter. It is slow for a large folder, which it reads whole."""
        start = self.trained_as or "+".join(map(fingerprint, self._adapter_files)) or None
        described = (self.files_checksum, start, self.tokenizer.form.legacy_frame)
        return sha256(repr(described).encode()).hexdigest()[:16]

    @property
    def files_checksum(self) -> str:
        """A hash of the checkpoint's and the tokenizer's files. For a hub model, its commit stands in for them."""
        own = self.source.revision or fingerprint(self.source.folder)
        return own if self.tokenizer_path is None else f"{own}+{fingerprint(self.tokenizer_path)}"

    @property
    def identity(self) -> str:
        """The sampled hash that format 1 stored in place of `checksum`. It can miss a change."""
        start = "+".join(sha256(file.read_bytes()).hexdigest()[:16] for file in self._adapter_files)
        weights = self.trained_as or start or sampled_fingerprint(network_folder(self.source.folder))
        # A checkpoint of format 1 mustn't be resumed if the special tokens around the input have changed since.
        now, then = (
            (each.frame, self.family.decoder_opening(each))
            for each in (self.tokenizer, self._tokenizer_with(legacy_frame=True))
        )
        return weights if now == then else f"{weights}-reframed"

    @property
    def _adapter_files(self) -> list[Path]:
        return tensor_files(self._adapter_folder) if self._adapter_folder else []

    @property
    def is_saved_in_nf4(self) -> bool:
        """Whether its checkpoint holds nf4 weights, so that it is quantized whatever the options say."""
        return is_saved_in_nf4(self.family.config)

    def is_in_nf4(self, quantization: str | None) -> bool:
        """Whether its matrices are in nf4 under this value of the option."""
        if quantization == "none" and self.is_saved_in_nf4:
            raise FlagpromptError(f"{self.source.name} is saved in nf4; for the quantization none, give the full model")
        return quantization == "nf4" or self.is_saved_in_nf4

    def check_trainable(self, hardware: Hardware) -> None:
        """Refuse ways of holding the weights that allow no training."""
        if hardware.device_map is not None:
            raise FlagpromptError("a device_map only scores; to train a large model, use nf4, or a launcher's ranks")
        if self.is_in_nf4(hardware.quantization) and self.adapter is None:
            raise FlagpromptError("weights in the quantization nf4 can't be trained; add an adapter, as in --peft lora")

    def use_legacy_frame(self) -> None:
        """Put the special tokens around each input that a run of format 1 was fitted with."""
        self.tokenizer = self._tokenizer_with(legacy_frame=True)

    def _tokenizer_with(self, **changes: Any) -> TokenizerAdapter:
        return TokenizerAdapter(self.tokenizer.vocabulary, replace(self.tokenizer.form, **changes))

    def read_network(self) -> Any:
        """A new network, with its patches and adapter. Its weights are memory-mapped, in their stored dtype."""
        if self._unsaved:
            with torch.inference_mode(False):
                return deepcopy(self._unsaved[0]).train(self.training)
        # New weights follow torch's seed, and leave its generator where the caller had it.
        place = self.source.name if self.source.revision else self.source.folder
        with located(place), torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            network: Any = self._load()
            if self.family.fast_paths:
                fastpaths.install(network, is_cloze=self.kind == "cloze")
            else:
                readout.hook_output_layer(network.get_output_embeddings())
            if self.adapter is not None:
                weights = self._adapter_weights or (read_adapter(self._adapter_folder) if self._adapter_folder else {})
                task_type = _PEFT_TASKS.get(self.kind) or _PEFT_TASKS.get(self.family.name)
                attach(self.adapter, network, weights, task_type, self.added_modules)
            return network.train(self.training)

    def adapt(self, adapter: Adapter, saved_in: Path | None = None) -> None:
        """Freeze the weights and add an adapter's, new or from a folder. Soft tokens change the tokenizer."""
        if self.adapter is not None or self.trained_as is not None:
            raise FlagpromptError("an adapter goes on a model as it was loaded, and this one has changed since")
        self.adapter, self._adapter_folder, self._network = adapter, saved_in, None
        if adapter.soft_tokens:
            self.tokenizer = self._tokenizer_with(soft_tokens=adapter.soft_tokens)

    def merge_adapter(self, quantization: str | None) -> None:
        """Fold the adapter into plain weights. In nf4, those start from the values that the four bits stand for."""
        network = self.read_network().cpu()
        Hardware(torch.device("cpu"), "fp32", quantization).quantize(network)
        merge(network)
        self.trained_as, self.adapter, self._adapter_folder = f"{self.checksum}-merged", None, None
        vars(self.family.config).pop("quantization_config", None)
        self.hold(network, Hardware(torch.device("cpu"), "fp32"), is_whole=True)

    def whole_network(self) -> Any:
        """The network in memory if there is a whole one, else one from the files."""
        return self._network if self._network is not None and self._is_whole else self.read_network()

    def materialize(self, hardware: Hardware, trainable: bool = False) -> None:
        """Load the weights onto a device. Frozen ones take the hardware's precision, and those to train are in fp32."""
        trains_all = trainable and self.adapter is None
        is_usable = self._is_placed and (self._is_whole or not trains_all)
        if self._network is not None and is_usable and hardware == self.hardware:
            return
        in_nf4 = self.is_in_nf4(hardware.quantization)
        if hardware.precision == "int8" and not self.family.fast_paths:
            raise FlagpromptError(f"int8 is one of the fast paths, which {fastpaths.SWITCH}=0 turns off")
        if hardware.precision == "int8" and in_nf4:
            raise FlagpromptError(f"{self.source.name} is saved in nf4; for the precision int8, give the full model")
        if hardware.rebuilds_network and self.adapter is None and self._is_whole and not self.has_files():
            self._unsaved = (self.whole_network().cpu(),)
        # A whole network may have been changed in place, so it is kept, and autocast narrows it on every call.
        if not self._is_whole or self.adapter is not None or hardware.rebuilds_network or in_nf4:
            self._drop_network()
        network = self.whole_network()
        narrow = network is not self._network and not trains_all and hardware.dtype != torch.float32
        adapter_weights = trained_parameters(network)  # before a device map hides any
        with located(self.source.name):
            hardware.place(network, narrow)
        self.hold(network, hardware, is_whole=not (narrow or in_nf4 or hardware.rebuilds_network))
        self._adapter_weights, self._is_placed = adapter_weights, True

    def _drop_network(self) -> None:
        """Free the network in memory before another is read, since a device may not have room for both."""
        if self._network is not None:
            self._network, self._cache = None, {}
            release()

    def hold(self, network: Any, hardware: Hardware, is_whole: bool, placement: Placement | None = None) -> None:
        """Replace the network in memory. With None, the weights are read again when they are next needed."""
        self._network, self.hardware, self._is_whole, self.placement = network, hardware, is_whole, placement
        self._adapter_weights = trained_parameters(network) if placement is None else {}
        self._cache, self._is_placed, self._unsaved = {}, False, () if is_whole else self._unsaved

    def cached[T](self, key: Hashable, make: Callable[[], T]) -> T:
        """Memoize something that is computed from the weights, such as their int8 copy, until they change."""
        versions = [parameter._version for parameter in self.network.parameters()]
        if (known := self._cache.get(key)) is None or known[0] != versions:
            known = versions, make()
            self._cache = dict([*self._cache.items(), (key, known)][-_MOST_CACHED:])
        return known[1]

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Turn dropout off for the length of a block."""
        if not self.training:
            yield
            return
        self.eval()
        try:
            yield
        finally:
            self.train()

    def has_files(self) -> bool:
        """Whether the files that it reads from are still there, and hold its present weights."""
        return self.trained_as == self._saved_as and (self._adapter_folder or self.source.folder).exists()

    def move_to(self, folder: Path) -> None:
        """From now on, read the weights from a folder that `save` wrote."""
        if self.adapter is not None:
            self._adapter_folder, self._saved_as = folder.resolve(), self.trained_as
            return
        self._set_folder(folder, folder)

    def _set_folder(self, folder: Path, config_folder: Path) -> None:
        family = find_family(config_folder)
        family.fast_paths = self.family.fast_paths  # the network in memory keeps its patches, or its lack of them
        self.source, self.family = self.source._replace(revision=None, folder=folder.resolve()), family
        self.tokenizer_path, self._saved_as, self._unsaved = None, self.trained_as, ()

    def save(self, folder: Path) -> None:
        """Write the weights and the tokenizer as transformers does. An adapter is written alone, as peft does.

        Args:
            folder: Where to write them. To keep a whole classifier, use its predictor's `save` instead.
        """
        if self.adapter is not None:
            network = self.whole_network()
            write_adapter(folder, trained_parameters(network), peft_config(network), self.source, self.added_modules)
            return
        save_network(self.whole_network(), folder)
        self.tokenizer.vocabulary.save(folder)

    def _run(self, work: Callable[[], Tensor]) -> Tensor:
        """Run one forward pass under autocast, and across the ranks if the weights are sharded."""
        with self.hardware.autocast():
            return work() if self.placement is None else self.placement.run(work)

    def _fit_embeddings(self, network: Any) -> None:
        """Grow the embedding matrix by a row for each command token that the tokenizer adapter added."""
        rows = network.config.get_text_config().vocab_size
        vocabulary = self.tokenizer.vocabulary
        if set(range(rows, vocabulary.size)) - vocabulary.reserved:
            raise FlagpromptError(f"the tokenizer has {vocabulary.size:,} tokens, but the model only {rows:,}")
        if len(self.tokenizer) > rows:
            with quietly(), torch.no_grad():
                network.resize_token_embeddings(len(self.tokenizer), mean_resizing=False)
                # The mean, not a random draw, so that every load gives the same model.
                for layer in filter(None, (network.get_input_embeddings(), network.get_output_embeddings())):
                    layer.weight[rows:] = layer.weight[:rows].mean(0)
