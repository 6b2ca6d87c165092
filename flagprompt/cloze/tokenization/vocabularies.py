"""One small interface over transformers' tokenizers and bare SentencePiece files."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from flagprompt.errors import FlagpromptError, first_line

_MESSAGE, _REPLY = "FLAGPROMPTMESSAGE", "FLAGPROMPTREPLY"
_OPEN_REASONING = re.compile(r"([<\[])((?:\w+:)?(?:think|thinking|thought|reasoning)[>\]])\s*\Z", re.IGNORECASE)


class Frame(NamedTuple):
    """The special tokens' ids before a text, between two texts, and after the last."""

    opening: list[int]
    separator: list[int]
    closing: list[int]


class Vocabulary(ABC):
    """What `TokenizerAdapter` needs of a tokenizer."""

    size: int
    own: dict[str, int]  # ids by role (MASK, CLS, SEP, PAD, UNK, EOS, BOS), for the roles that it declares
    reserved: set[int]  # ids that no text may produce
    limit: int | None = None
    has_token_types = False
    has_chat_template = False

    @abstractmethod
    def encode(self, texts: list[str]) -> list[list[int]]:
        """Each text's token ids, with no special tokens added."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text of these ids."""

    @abstractmethod
    def token(self, token_id: int) -> str:
        """How the vocabulary spells an id."""

    @abstractmethod
    def find(self, token: str) -> int | None:
        """The id of exactly this token, if there is one."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write files that give the same ids when they are loaded."""

    def frame(self) -> Frame:
        """The special tokens that the tokenizer itself would add."""
        return Frame([], [], [])

    def set_limit(self, limit: int) -> None:
        self.limit = limit

    def chat_frame(self, skips_reasoning: bool = True) -> Frame:
        """The ids around a user's message, up to where the answer starts, behind any block of reasoning."""
        raise FlagpromptError("this tokenizer has no chat template")


class TransformersVocabulary(Vocabulary):
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.size = max(tokenizer.get_vocab().values()) + 1
        self._numbers = list(range(self.size))  # records share these int objects, in a fifth of the memory
        roles = ("MASK", "CLS", "SEP", "PAD", "UNK", "EOS", "BOS")
        ids = {role: getattr(tokenizer, f"{role.lower()}_token_id", None) for role in roles}
        self.own = {role: token_id for role, token_id in ids.items() if token_id is not None}
        special = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.reserved = (special | set(tokenizer.all_special_ids)) - {self.own.get("UNK")}
        # A tokenizer with no known limit reports a huge one.
        self.limit = tokenizer.model_max_length if tokenizer.model_max_length < 10**9 else None
        self.has_token_types = "token_type_ids" in tokenizer.model_input_names
        self.has_chat_template = bool(tokenizer.chat_template)

    def encode(self, texts: list[str]) -> list[list[int]]:
        if not texts or not self.tokenizer.is_fast:
            settings = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
            return self.tokenizer(texts, **settings)["input_ids"] if texts else []
        # The backend is called directly, since transformers' offsets and masks would double the time.
        backend = self.tokenizer.backend_tokenizer
        if backend.truncation or backend.padding or not backend.encode_special_tokens:
            backend.no_truncation()
            backend.no_padding()
            backend.encode_special_tokens = True
        number = self._numbers.__getitem__
        return [[*map(number, each.ids)] for each in backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def token(self, token_id: int) -> str:
        return self.tokenizer.convert_ids_to_tokens(token_id) or ""

    def find(self, token: str) -> int | None:
        token_id = self.tokenizer.convert_tokens_to_ids(token)
        return token_id if token_id is not None and self.token(token_id) == token else None

    def save(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)

    def frame(self) -> Frame:
        opening, closing = self._added_around("a")
        return Frame(opening, self._added_around("a", "a")[1], closing)

    def _added_around(self, *texts: str) -> list[list[int]]:
        """The special ids before each of these texts, then those after the last."""
        encoded = self.tokenizer(*texts, return_special_tokens_mask=True)
        runs: list[list[int]] = [[]]
        pairs = zip(encoded["special_tokens_mask"], encoded["input_ids"], strict=True)
        for is_added, run in groupby(pairs, key=lambda pair: pair[0]):
            if is_added:
                runs[-1] = [token_id for _, token_id in run]
            else:
                runs.append([])
        return runs

    def set_limit(self, limit: int) -> None:
        self.limit = self.tokenizer.model_max_length = limit

    def chat_frame(self, skips_reasoning: bool = True) -> Frame:
        head, _, tail = self._rendered(user=_MESSAGE).partition(_MESSAGE)
        tail += self._up_to_answer(tail) if skips_reasoning else ""
        opening, closing = self.tokenizer([head.rstrip(" "), tail], add_special_tokens=False)["input_ids"]
        return Frame(opening, [], closing)

    def _up_to_answer(self, tail: str) -> str:
        """The empty reasoning block, such as `<think></think>`, that a model would write before a direct answer."""
        with suppress(FlagpromptError):  # a template needn't take a finished exchange
            exchange = self._rendered(user=_MESSAGE, assistant=_REPLY).partition(_MESSAGE)[2]
            before, reply, _ = exchange.partition(_REPLY)
            if reply and before.startswith(tail) and before[len(tail) :].strip():
                return before[len(tail) :]
        opened = _OPEN_REASONING.search(tail)
        return f"\n{opened[1]}/{opened[2]}\n\n" if opened else ""

    def _rendered(self, **turns: str) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                [{"role": role, "content": content} for role, content in turns.items()],
                tokenize=False,
                add_generation_prompt="assistant" not in turns,
                enable_thinking=False,
                # Some templates print today's date, which would change the scores overnight.
                strftime_now=date(2025, 1, 1).strftime,
            )
        except Exception as error:  # Jinja's sandbox has its own, and passes on those of a template's expressions
            raise FlagpromptError(f"its chat template can't be filled in: {first_line(error)}") from None


class SentencePieceVocabulary(Vocabulary):
    def __init__(self, path: Path) -> None:
        from sentencepiece import SentencePieceProcessor

        try:
            self.processor = processor = SentencePieceProcessor(model_file=str(path))
        except (OSError, RuntimeError) as error:
            raise FlagpromptError(f"{path} is not a SentencePiece model: {first_line(error)}") from None
        self.size = processor.get_piece_size()
        ids = {
            "PAD": processor.pad_id(),
            "UNK": processor.unk_id(),
            "EOS": processor.eos_id(),
            "BOS": processor.bos_id(),
            **{role: self.find(f"[{role}]") or self.find(f"<{role.lower()}>") for role in ("MASK", "CLS", "SEP")},
        }
        self.own = {role: token_id for role, token_id in ids.items() if token_id is not None and token_id >= 0}
        sentinels = {token_id for number in range(100) if (token_id := self.find(f"<extra_id_{number}>"))}
        self.reserved = (set(self.own.values()) | sentinels) - {self.own["UNK"]}

    def encode(self, texts: list[str]) -> list[list[int]]:
        return self.processor.encode(texts) if texts else []

    def decode(self, ids: Sequence[int]) -> str:
        return self.processor.decode(list(ids))

    def token(self, token_id: int) -> str:
        return self.processor.id_to_piece(token_id)

    def find(self, token: str) -> int | None:
        token_id = self.processor.piece_to_id(token)
        return token_id if self.token(token_id) == token else None

    def save(self, folder: Path) -> None:
        (folder / "sentencepiece.model").write_bytes(self.processor.serialized_model_proto())


def load_vocabulary(path: Path) -> Vocabulary:
    """`path` is a model's folder or a SentencePiece file."""
    if path.is_file():
        return SentencePieceVocabulary(path)
    pieces = sorted(path.glob("*.model"))
    # Under these names transformers knows the file, and shifts or adds ids as the model expects.
    known = ("tokenizer.json", "tokenizer_config.json", "spiece.model", "sentencepiece.bpe.model")
    if pieces and not ((path / "config.json").exists() and any((path / name).exists() for name in known)):
        return SentencePieceVocabulary(pieces[0])

    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise FlagpromptError(f"its tokenizer can't be loaded: {first_line(error)}") from None
    # Given no files, transformers builds a tokenizer of special tokens alone, and says nothing.
    if len(tokenizer) > len(tokenizer.all_special_ids) + 1:
        return TransformersVocabulary(tokenizer)
    if pieces:
        return SentencePieceVocabulary(pieces[0])
    raise FlagpromptError("it has no tokenizer files")
