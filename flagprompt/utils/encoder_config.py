"""Reads from sentence-transformers' files how a model turns a text into an embedding. Nothing here needs torch."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from flagprompt.errors import FlagpromptError

MODULES_FILE, POOLING_FILE = "modules.json", "1_Pooling/config.json"
_MODEL_FILE = "config_sentence_transformers.json"
_TRANSFORMER_FILES = tuple(
    f"sentence_{kind}_config.json"
    for kind in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
SETTINGS_FILES = (MODULES_FILE, _MODEL_FILE, *_TRANSFORMER_FILES)

Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
# Older files have a switch for each mode. The modes that are on are joined in this order.
_SWITCHES: dict[str, Pooling] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# These settings are supported only when they are empty or have this value.
_SUPPORTED_VALUES = {
    "model_type": "SentenceTransformer",
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
# These settings don't affect the embedding of a plain text.
_IRRELEVANT = {"__version__", "requirements", "similarity_fn_name", "unpad_inputs", "query_length", "document_length"}

_Count = Annotated[int, msgspec.Meta(ge=1)]
_Subfolder = Annotated[str, msgspec.Meta(pattern=r"^(\w[\w.-]*(/|$))*$")]


class Module(msgspec.Struct, frozen=True):
    """An entry of `modules.json`."""

    type: str
    path: _Subfolder

    @property
    def kind(self) -> str:
        """The class's name. sentence-transformers' own lose their package, which varies between its versions."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type

    @property
    def has_weights(self) -> bool:
        return self.kind in ("Dense", "LayerNorm")


class EncoderConfig(msgspec.Struct, frozen=True, kw_only=True):
    """What a sentence encoder does around its network. A run stores this."""

    network: _Subfolder = ""
    prompt: str = ""  # stands before every text
    do_lower_case: bool = False
    max_seq_length: _Count | None = None
    pooling: Annotated[tuple[Pooling, ...], msgspec.Meta(min_length=1)] = ("mean",)
    include_prompt: bool = True  # in the pooling
    layers: tuple[Module, ...] = ()  # after the pooling
    truncate_dim: _Count | None = None


def list_modules(folder: Path) -> list[Module]:
    return read_json(folder, MODULES_FILE, list[Module]) if (folder / MODULES_FILE).is_file() else []


def network_folder(folder: Path) -> Path:
    """The folder, or the subfolder, that holds the transformers checkpoint."""
    return next((folder / each.path for each in list_modules(folder) if each.kind == "Transformer"), folder)


def read_encoder_config(folder: Path) -> EncoderConfig | None:
    """Read sentence-transformers' files, or return None if there are none. An unsupported setting is an error."""
    modules = [module for module in list_modules(folder) if module.kind != "Dropout"]
    if modules:
        _check_order(modules)
        network, pooling_file = modules[0].path, str(Path(modules[1].path, "config.json"))
    elif (folder / POOLING_FILE).is_file():
        network, pooling_file = "", POOLING_FILE
    else:
        return None
    files = [str(Path(network, name)) for name in _TRANSFORMER_FILES]
    settings = _settings(folder, files, "max_seq_length", "do_lower_case")
    settings |= _settings(folder, [_MODEL_FILE], "prompts", "default_prompt_name", "truncate_dim")
    settings |= _pooling(folder, pooling_file)
    prompts, name = settings.pop("prompts", {}), settings.pop("default_prompt_name", None)
    if name is not None and not (isinstance(prompts, dict) and str(name) in prompts):
        raise FlagpromptError(f"its default_prompt_name, {name!r}, is not among its prompts")
    settings |= {"network": network, "prompt": "" if name is None else prompts[str(name)] or ""}
    try:
        return msgspec.structs.replace(msgspec.convert(settings, EncoderConfig), layers=tuple(modules[2:]))
    except msgspec.ValidationError as error:
        raise FlagpromptError(f"its sentence-transformers settings can't be followed: {error}") from None


def read_json[T](folder: Path, name: str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode((folder / name).read_bytes(), type=kind)
    except msgspec.ValidationError as error:
        raise FlagpromptError(f"its {name} can't be followed: {error}") from None
    except OSError, msgspec.DecodeError, RecursionError:
        raise FlagpromptError(f"its {name} is missing or damaged") from None


def _check_order(modules: list[Module]) -> None:
    known = "a Transformer, a Pooling, and then any of Dense, LayerNorm and Normalize"
    for index, module in enumerate(modules):
        if module.kind not in (("Transformer",), ("Pooling",), ("Dense", "LayerNorm", "Normalize"))[min(index, 2)]:
            raise FlagpromptError(f"its module {module.kind} is not supported there; an encoder may have {known}")
    if len(modules) < 2:
        raise FlagpromptError(f"its {MODULES_FILE} lists no Pooling module")


def _settings(folder: Path, names: list[str], *followed: str) -> dict[str, Any]:
    """The `followed` keys of the first of these files that exists. Any other key that matters is an error."""
    name = next((name for name in names if (folder / name).is_file()), None)
    found = {} if name is None else read_json(folder, name, dict[str, Any])
    for key, value in found.items():
        if value and key not in (*followed, *_IRRELEVANT) and value != _SUPPORTED_VALUES.get(key):
            raise FlagpromptError(f"its {name} sets {key} to {value!r:.200}, which is not supported")
    return {key: found[key] for key in followed if found.get(key) is not None}


def _pooling(folder: Path, name: str) -> dict[str, Any]:
    if not (folder / name).is_file():
        raise FlagpromptError(f"its {name} is missing")
    widths = ("embedding_dimension", "word_embedding_dimension")
    found = _settings(folder, [name], "pooling_mode", "include_prompt", *widths, *_SWITCHES)
    modes = found.get("pooling_mode") or [mode for key, mode in _SWITCHES.items() if found.get(key)] or "mean"
    return {
        "pooling": [modes] if isinstance(modes, str) else modes,
        "include_prompt": found.get("include_prompt", True),
    }
