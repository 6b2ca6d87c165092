"""`TokenizerAdapter`: one interface to any tokenizer, which supplies the special tokens that it lacks."""

import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from flagprompt.cloze.tokenization.vocabularies import Frame, TransformersVocabulary, Vocabulary, load_vocabulary
from flagprompt.errors import located, unknown
from flagprompt.utils.hub import fetch

COMMANDS = ("MASK", "CLS", "SEP", "PAD", "UNK", "EOS", "SOP", "EOP")

# JSON can hold half of a surrogate pair, which no tokenizer accepts.
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")

# What to use for a command that the tokenizer doesn't declare: another role, or a token of this spelling.
_EQUIVALENTS = {
    "MASK": ("[MASK]", "<mask>", "<extra_id_0>"),
    "CLS": ("[CLS]", "BOS"),
    "SEP": ("[SEP]", "EOS"),
    "PAD": ("[PAD]", "<pad>"),
    "UNK": (),
    "EOS": ("SEP",),
    "SOP": ("<|startofpiece|>", "<extra_id_0>"),
    "EOP": ("<|endofpiece|>", "<extra_id_1>"),
}


class CommandToken(NamedTuple):
    """A special token by its role, such as MASK. docs/scoring.md explains the origins."""

    name: str
    token: str
    id: int
    origin: Literal["own", "equivalent", "alias", "added"]


@dataclass(frozen=True, kw_only=True)
class InputForm:
    """What a model expects of its input. Its family sets this, so that encoding needs to know no family.

    A *frame* is the special tokens before, between and after the texts. Exported runs store these fields by name.
    """

    feeds: tuple[str, ...] = ()  # command tokens that the model must be fed, and that are added if they are missing
    blank_width: int | None = None  # how many tokens the blank takes up; None for as many as the answer has
    has_segments: bool = False  # {sep} becomes the tokenizer's separator, and not just a space
    left_to_right: bool = False
    instruction: bool = False  # the model is asked about the cloze, and replies with the answer
    encodes_apart: bool = False  # each side of the blank, and each answer, is tokenized as a text of its own
    limit: int | None = None  # the most tokens in an input
    soft_tokens: int = 0  # the length of a soft prompt that opens every input. Its ids count down from -1
    keeps_frame: bool = False  # a text gets exactly the tokenizer's own special tokens
    lower_case: bool = False
    # For runs of format 1: `keeps_frame` is ignored, a reasoning block stays open, decoders start as they did then, and
    # `follows_lm_bff` is off.
    legacy_frame: bool = False

    @property
    def has_own_frame(self) -> bool:
        return self.keeps_frame and not self.legacy_frame

    @property
    def is_masked(self) -> bool:
        """Whether the blank stands as one mask for each of the answer's tokens."""
        return self.has_segments and "MASK" in self.feeds

    @property
    def follows_lm_bff(self) -> bool:
        """Whether a label word has a leading space even where it opens the input, as in Gao et al. (2021)."""
        return self.is_masked and not self.legacy_frame

    @property
    def predicts_first_word(self) -> bool:
        """Whether a blank that opens the text needs a start token before it. A sentence encoder's doesn't."""
        return self.left_to_right and not self.has_own_frame


class TokenizerAdapter:
    """Wraps any tokenizer so that it has every command token: MASK, CLS, SEP, PAD, UNK, EOS, SOP and EOP.

    Text stays text: a row that spells `<mask>` or `[SEP]` never gets that special token. To score or train a model,
    use the adapter that it comes with, `model.tokenizer`, which knows the input that the model expects.

    Args:
        tokenizer: A transformers tokenizer. It is copied, and so left unchanged.
        form: The input that a model expects. By default, a masked model's if the tokenizer has a mask.

    Examples:
        >>> from flagprompt import ClozeModel
        >>> tokenizer = ClozeModel.from_pretrained("FacebookAI/roberta-base").tokenizer
        >>> mask = tokenizer.get_command("MASK")
        >>> [ids] = tokenizer.encode(["a <mask> in a text"])
        >>> mask.token, mask.id in ids, tokenizer.decode(ids)
        ('<mask>', False, 'a <mask> in a text')
    """

    def __init__(self, tokenizer: Any, form: InputForm | None = None) -> None:
        is_own = isinstance(tokenizer, Vocabulary)
        self.vocabulary: Vocabulary = tokenizer if is_own else TransformersVocabulary(deepcopy(tokenizer))
        self.form = form or InputForm(has_segments="MASK" in self.vocabulary.own)
        self.added: dict[int, str] = {}
        self.commands = {name: self._resolve(name) for name in COMMANDS}
        self.own_frame = self.vocabulary.frame()
        frame = self._build_frame()
        self.frame = frame._replace(opening=frame.opening + [-1 - index for index in range(self.form.soft_tokens)])
        self.limit = min(filter(None, [self.form.limit, self.vocabulary.limit]), default=None)
        broken, spaced = self.vocabulary.encode(["a\nb", "a b"])
        self.keeps_line_breaks = broken != spaced and not self.form.encodes_apart

    @classmethod
    def from_pretrained(cls, name: str | Path, form: InputForm | None = None) -> Self:
        """Load a tokenizer without its model's weights.

        Args:
            name: A hub name, a folder or a SentencePiece `.model` file.
            form: The input that a model expects.

        Returns:
            The adapter.

        Raises:
            FlagpromptError: If the files are missing or damaged.
        """
        with located(name):
            return cls(load_vocabulary(Path(name) if Path(name).is_file() else fetch(name, weights=False).folder), form)

    def get_command(self, name: str) -> CommandToken:
        """Look up a command token. Each of the eight exists, whatever the tokenizer.

        Args:
            name: MASK, CLS, SEP, PAD, UNK, EOS, SOP or EOP, in any case.

        Returns:
            Its `name`, its spelling as `token`, its `id`, and its `origin`.

        Raises:
            FlagpromptError: If the name is none of these.
        """
        if name.upper() not in self.commands:
            raise unknown("command token", name, COMMANDS)
        return self.commands[name.upper()]

    def __len__(self) -> int:
        return self.vocabulary.size + len(self.added)

    def _resolve(self, name: str) -> CommandToken:
        vocabulary, own = self.vocabulary, self.vocabulary.own
        if name in own:
            return CommandToken(name, vocabulary.token(own[name]), own[name], "own")
        for equivalent in _EQUIVALENTS[name]:
            found = own.get(equivalent) if equivalent.isalpha() else vocabulary.find(equivalent)
            if found is not None:
                return CommandToken(name, vocabulary.token(found), found, "equivalent")
        if name in self.form.feeds:
            # Ids follow from the tokenizer alone, so they are the same after every load.
            token_id = len(self)
            self.added[token_id] = f"[{name}]"
            return CommandToken(name, f"[{name}]", token_id, "added")
        alias = next((own[role] for role in ("EOS", "SEP", "PAD", "UNK") if role in own), 0)
        return CommandToken(name, vocabulary.token(alias), alias, "alias")

    def _build_frame(self) -> Frame:
        form, own = self.form, self.own_frame
        if form.instruction and self.vocabulary.has_chat_template and (form.left_to_right or not form.legacy_frame):
            return self.vocabulary.chat_frame(skips_reasoning=not form.legacy_frame)
        if form.has_own_frame:
            return own
        if form.left_to_right:
            return Frame(own.opening, [], [])
        if own.closing:
            return own
        if form.has_segments:
            return Frame([self.commands["CLS"].id], [self.commands["SEP"].id], [self.commands["SEP"].id])
        return Frame([], [], [self.commands["EOS"].id])

    def encode(self, texts: Sequence[str], continues: Sequence[bool] | None = None) -> list[list[int]]:
        """Tokenize texts, adding no special tokens and reading none from them.

        Args:
            texts: The texts.
            continues: For each text, whether it stands in mid-sentence. If so, it doesn't get the space that
                SentencePiece and some BPE tokenizers put in front of a text.

        Returns:
            Each text's token ids.
        """
        texts = [text if text.isascii() else _LONE_SURROGATE.sub("\ufffd", text) for text in texts]
        if self.form.lower_case:
            # Letter by letter, as tokenizers do it: Python would give a word's last sigma another form.
            texts = [text.replace("\N{GREEK CAPITAL LETTER SIGMA}", "\u03c3").lower() for text in texts]
        if continues is None or self.form.encodes_apart or not any(continues):
            encoded = self.vocabulary.encode(texts)
        else:
            encoded = self._encode_in_place(texts, continues)
        reserved = self.vocabulary.reserved
        return [ids if reserved.isdisjoint(ids) else self._as_characters(ids) for ids in encoded]

    def _encode_in_place(self, texts: Sequence[str], continues: Sequence[bool]) -> list[list[int]]:
        """Tokenize each continuation behind a dummy character, the anchor, and drop the anchor's tokens.

        If the tokenizer merges the two, another anchor is tried, and at last none.
        """
        encoded: list[list[int]] = [[] for _ in texts]
        pending = [index for index, text in enumerate(texts) if text]
        for before_word, before_other in ((")", "a"), ("1", "1"), ("", "")):
            if not pending:
                break
            anchors = [
                (before_word if texts[index][0].isalnum() else before_other) if continues[index] else ""
                for index in pending
            ]
            distinct = list(set(anchors))
            anchored = [anchor + texts[index] for anchor, index in zip(anchors, pending, strict=True)]
            results = self.vocabulary.encode(distinct + anchored)
            anchor_ids = dict(zip(distinct, results, strict=False))
            merged = []
            for index, anchor, ids in zip(pending, anchors, results[len(distinct) :], strict=True):
                prefix = anchor_ids[anchor] if anchor else []
                if ids[: len(prefix)] == prefix:
                    encoded[index] = ids[len(prefix) :]
                else:
                    merged.append(index)
            pending = merged
        return encoded

    def _as_characters(self, ids: list[int]) -> list[int]:
        """Unigram vocabularies list `</s>` and `<mask>` as ordinary pieces; these become their characters."""
        reserved = self.vocabulary.reserved
        spelt = []
        for token_id in ids:
            if token_id in reserved:
                characters = self.vocabulary.token(token_id)
                pieces = self._encode_in_place(characters, [True] * len(characters))
                spelt += [piece for group in pieces for piece in group if piece not in reserved]
            else:
                spelt.append(token_id)
        return spelt

    def tokens(self, ids: Sequence[int]) -> list[str]:
        """Spell token ids as the vocabulary does.

        Args:
            ids: Token ids.

        Returns:
            A string for each. It is empty for an id past the vocabulary, as in a padded embedding matrix.
        """
        size = self.vocabulary.size
        return [self.vocabulary.token(each) if each < size else self.added.get(each, "") for each in ids]

    def decode(self, ids: Sequence[int]) -> str:
        """Turn token ids back into text.

        Args:
            ids: Token ids.

        Returns:
            The text, with any special tokens in it.
        """
        runs = groupby(ids, key=lambda token_id: token_id < self.vocabulary.size)
        return "".join(
            self.vocabulary.decode(list(run)) if is_own else "".join(self.tokens(list(run))) for is_own, run in runs
        )
