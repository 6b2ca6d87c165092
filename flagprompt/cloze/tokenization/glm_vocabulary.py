"""GLM's tokenizers, read from their files, since transformers can load them only by running the hub's code."""

import json
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from flagprompt.cloze.tokenization.vocabularies import Frame, SentencePieceVocabulary, Vocabulary
from flagprompt.errors import FlagpromptError, first_line

# GPT-2's and the Chinese models' spellings, then RoBERTa's.
_SPELLINGS = {
    "CLS": ("[CLS]", "<s>"),
    "MASK": ("[MASK]", "<mask>"),
    "EOS": ("<|endoftext|>", "</s>"),
    "PAD": ("<|endoftext|>", "</s>"),
    "SOP": ("<|startofpiece|>",),
    "EOP": ("<|endofpiece|>",),
}
_FILES = ("vocab.json", "merges.txt", "cog-pretrain.model", "added_tokens.json", "tokenizer_config.json")


class GLMVocabulary(Vocabulary):
    """A byte-level BPE or a SentencePiece model, followed by `added_tokens.json`."""

    def __init__(self, folder: Path) -> None:
        self._files = {name: (folder / name).read_bytes() for name in _FILES if (folder / name).is_file()}
        try:
            self._added: dict[str, int] = json.loads(self._files.get("added_tokens.json", b"{}"))
            has_pieces = "cog-pretrain.model" in self._files
            self._base = SentencePieceVocabulary(folder / "cog-pretrain.model") if has_pieces else _ByteLevel(folder)
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise FlagpromptError(f"its tokenizer can't be loaded: {first_line(error)}") from None
        self._names = {token_id: token for token, token_id in self._added.items()}
        self.size = max([self._base.size, *(token_id + 1 for token_id in self._names)])
        self.own = {role: token_id for role, token_id in self._base.own.items() if role == "UNK"}
        for role, spellings in _SPELLINGS.items():
            if found := [token_id for token_id in map(self.find, spellings) if token_id is not None]:
                self.own[role] = found[0]
        if "SOP" not in self.own or "MASK" not in self.own:
            raise FlagpromptError("its added_tokens.json is missing, or lacks the mask or <|startofpiece|>")
        self.reserved = {*self._names, *self.own.values()} - {self.own.get("UNK", -1)}

    def encode(self, texts: list[str]) -> list[list[int]]:
        return self._base.encode(texts)

    def decode(self, ids: Sequence[int]) -> str:
        runs = groupby(ids, key=lambda token_id: token_id < self._base.size)
        return "".join(
            self._base.decode(list(run)) if is_base else "".join(map(self.token, run)) for is_base, run in runs
        )

    def token(self, token_id: int) -> str:
        return self._names.get(token_id) or (self._base.token(token_id) if token_id < self._base.size else "")

    def find(self, token: str) -> int | None:
        return self._added[token] if token in self._added else self._base.find(token)

    def frame(self) -> Frame:
        return Frame([self.own["CLS"]], [], [self.own["EOS"]])

    def save(self, folder: Path) -> None:
        for name, content in self._files.items():
            (folder / name).write_bytes(content)


class _ByteLevel:
    def __init__(self, folder: Path) -> None:
        self._backend = Tokenizer(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
        self._backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self._backend.decoder = decoders.ByteLevel()
        self.size = self._backend.get_vocab_size()
        self.own: dict[str, int] = {}

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids))

    def token(self, token_id: int) -> str:
        return self._backend.id_to_token(token_id) or ""

    def find(self, token: str) -> int | None:
        return self._backend.token_to_id(token)
