"""Small tokenizers of each kind and small random models of each family, made with no network."""

import io
import json
import string
from copy import deepcopy

import sentencepiece
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

WORDS = """It it was is the a film food great terrible good bad very okay Yes No Maybe yes no true false Do you mean
because so and or not cat dog rain wet dry Overall Answer one two three four five""".split()  # noqa: SIM905
CHINESE = "这是一则新闻体育财经股票比赛今天。：，"
CHARACTERS = string.ascii_letters + string.digits + string.punctuation + CHINESE
CHAT_TEMPLATE = (
    "<|user|>\n{{ messages[0]['content'] }}<|end|>\n{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


def _wrapped(backend, specials, single=None, pair=None, extra=(), **settings):
    backend.add_special_tokens([*specials.values(), *extra])
    if single:
        ids = [(token, backend.token_to_id(token)) for token in set(specials.values())]
        backend.post_processor = processors.TemplateProcessing(single=single, pair=pair, special_tokens=ids)
    roles = {f"{role}_token": token for role, token in specials.items()}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles, **settings)


def wordpiece():
    specials = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
    tokens = [*specials.values(), *CHARACTERS, *(f"##{letter}" for letter in CHARACTERS), *map(str.lower, WORDS)]
    backend = Tokenizer(models.WordPiece({t: i for i, t in enumerate(dict.fromkeys(tokens))}, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(lowercase=True)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return _wrapped(backend, specials, "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", model_input_names=names)


def _byte_bpe(first_tokens):
    words = [f"Ġ{word}" for word in WORDS] + ["Yes", "No", "Maybe"]
    merges = list(dict.fromkeys((word[:end], word[end]) for word in words for end in range(1, len(word))))
    tokens = [*first_tokens, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return backend


def roberta_bpe():
    specials = {"cls": "<s>", "pad": "<pad>", "sep": "</s>", "unk": "<unk>", "mask": "<mask>"}
    backend = _byte_bpe(specials.values())
    return _wrapped(backend, {**specials, "bos": "<s>", "eos": "</s>"}, "<s> $A </s>", "<s> $A </s> </s> $B </s>")


def gpt2_bpe():
    return _wrapped(_byte_bpe(["<|endoftext|>"]), dict.fromkeys(["bos", "eos", "unk"], "<|endoftext|>"))


def _unigram(reserved):
    """As in T5 and XLM-R, the special tokens are also ordinary pieces."""
    pieces = [(token, 0.0) for token in reserved] + [(f"▁{word}", -2.0) for word in WORDS]
    pieces += [(character, -6.0) for character in "▁" + CHARACTERS]
    backend = Tokenizer(models.Unigram(pieces, unk_id=reserved.index("<unk>")))
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    backend.decoder = decoders.Metaspace()
    return backend


def masked_unigram():
    specials = {"cls": "<s>", "pad": "<pad>", "sep": "</s>", "unk": "<unk>", "mask": "<mask>"}
    return _wrapped(_unigram(list(specials.values())), specials, "<s> $A </s>", "<s> $A </s> $B </s>")


def t5_unigram():
    specials, sentinels = {"pad": "<pad>", "eos": "</s>", "unk": "<unk>"}, ["<extra_id_0>", "<extra_id_1>"]
    return _wrapped(_unigram([*specials.values(), *sentinels]), specials, "$A </s>", "$A </s> $B </s>", sentinels)


def llama_unigram():
    specials = {"unk": "<unk>", "bos": "<s>", "eos": "</s>"}
    return _wrapped(_unigram(list(specials.values())), specials, "<s> $A", "<s> $A <s> $B")


def chat_bpe():
    turns = ["<|user|>", "<|assistant|>"]
    return _wrapped(_byte_bpe(["<|end|>", *turns]), {"eos": "<|end|>"}, extra=turns, chat_template=CHAT_TEMPLATE)


def gemma_unigram():
    """It opens a text with BOS, and closes it with nothing."""
    specials = {"pad": "<pad>", "eos": "<eos>", "bos": "<bos>", "unk": "<unk>"}
    backend = _unigram([*specials.values(), "<extra_id_0>"])
    return _wrapped(backend, specials, "<bos> $A", "<bos> $A <bos> $B", ["<extra_id_0>"])


def mbart_unigram():
    """It closes a text with EOS and the language."""
    specials = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>", "mask": "<mask>", "cls": "en_XX"}
    return _wrapped(_unigram(list(specials.values())), specials, "$A </s> en_XX", "$A $B </s> en_XX")


def closing_bpe():
    """A left-to-right tokenizer that closes a text with EOS, as Qwen3-Embedding's does."""
    end = "<|endoftext|>"
    return _wrapped(_byte_bpe([end]), dict.fromkeys(["eos", "pad"], end), f"$A {end}", f"$A $B {end}")


def bare_sentencepiece():
    """The bytes of a `.model` file with no MASK, CLS, SEP or PAD."""
    model = io.BytesIO()
    lines = [" ".join(WORDS[start:] + WORDS[:start]) for start in range(len(WORDS))] + [CHARACTERS]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type="bpe",
        vocab_size=260,
        hard_vocab_limit=False,
        character_coverage=1.0,
        minloglevel=2,
    )
    return model.getvalue()


_BERT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
_BERT |= {"max_position_embeddings": 512, "initializer_range": 0.15}
_GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512, "initializer_range": 0.15}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
_BART = {"d_model": 32, "init_std": 0.15, "decoder_start_token_id": 2}
_BART |= {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in [("layers", 1), ("attention_heads", 4), ("ffn_dim", 64)]
}
_GEMMA = _BERT | {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 4}
# Its caps are low enough to change the scores.
_GEMMA2 = _GEMMA | {"query_pre_attn_scalar": 2, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}
_GEMMA3 = _GEMMA | {"query_pre_attn_scalar": 8, "layer_types": ["sliding_attention", "full_attention"]}
_PHI3 = _BERT | {"num_key_value_heads": 2, "sliding_window": 12, "original_max_position_embeddings": 256}
_PHI3 |= {"rope_parameters": {"rope_type": "longrope", "short_factor": [1, 1.5, 2, 3], "long_factor": [4, 6, 8, 9]}}
_YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.1}
_MINISTRAL3 = _BERT | {"num_key_value_heads": 2, "head_dim": 8, "rope_parameters": _YARN | {"rope_theta": 1e4}}
_VISION = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 8, "patch_size": 4}
MASKED, CAUSAL, SEQ2SEQ = "AutoModelForMaskedLM", "AutoModelForCausalLM", "AutoModelForSeq2SeqLM"
MULTIMODAL = "AutoModelForImageTextToText"

# name: the Auto class, the model type, the tokenizer and the config
SPECS = {
    "bert": (MASKED, "bert", wordpiece, _BERT),
    "roberta": (MASKED, "roberta", roberta_bpe, _BERT | {"max_position_embeddings": 514}),
    "albert": (MASKED, "albert", masked_unigram, _BERT | {"embedding_size": 16}),
    "distilbert": (
        MASKED,
        "distilbert",
        wordpiece,
        {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 64, "initializer_range": 0.15},
    ),
    "xlm-roberta": (MASKED, "xlm-roberta", masked_unigram, _BERT),
    "modernbert": (
        MASKED,
        "modernbert",
        roberta_bpe,
        _BERT | {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 2},
    ),
    "gpt2": (CAUSAL, "gpt2", gpt2_bpe, _GPT2),
    "llama": (CAUSAL, "llama", llama_unigram, _BERT | {"num_key_value_heads": 2}),
    "mistral": (CAUSAL, "mistral", llama_unigram, _BERT | {"num_key_value_heads": 2, "sliding_window": 12}),
    "qwen2": (CAUSAL, "qwen2", gpt2_bpe, _BERT | {"num_key_value_heads": 2}),
    "qwen3": (CAUSAL, "qwen3", gpt2_bpe, _BERT | {"num_key_value_heads": 2, "head_dim": 8}),
    "gemma2": (CAUSAL, "gemma2", gemma_unigram, _GEMMA2),
    "gemma3": (CAUSAL, "gemma3_text", gemma_unigram, _GEMMA3),
    "gemma3-vision": (
        MULTIMODAL,
        "gemma3",
        gemma_unigram,
        {"text_config": _GEMMA3, "vision_config": _VISION, "mm_tokens_per_image": 4},
    ),
    "phi3": (CAUSAL, "phi3", llama_unigram, _PHI3),
    "mistral3": (
        MULTIMODAL,
        "mistral3",
        llama_unigram,
        {
            "text_config": _MINISTRAL3 | {"model_type": "ministral3", "tie_word_embeddings": False},
            "vision_config": _VISION | {"model_type": "pixtral"},
            "tie_word_embeddings": False,
        },
    ),
    "chat": (CAUSAL, "llama", chat_bpe, _BERT),
    "t5": (SEQ2SEQ, "t5", t5_unigram, _T5),
    "flan": (SEQ2SEQ, "t5", t5_unigram, _T5 | {"feed_forward_proj": "gated-gelu", "n_positions": 512}),
    # Types for which the project has no fast path.
    "deberta": (MASKED, "deberta-v2", masked_unigram, _BERT | {"pooler_hidden_size": 32}),
    "mobilebert": (MASKED, "mobilebert", wordpiece, _BERT | {"embedding_size": 16, "intra_bottleneck_size": 16}),
    "bloom": (CAUSAL, "bloom", gpt2_bpe, {"hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.15}),
    "bart": (SEQ2SEQ, "bart", roberta_bpe, _BART),
    # Tokenizers that lack what the model must be fed.
    "bert-gpt2-tokenizer": (MASKED, "bert", gpt2_bpe, _BERT),
    "bert-bare": (MASKED, "bert", bare_sentencepiece, _BERT),
    "llama-bare": (CAUSAL, "llama", bare_sentencepiece, _BERT),
}
# Models whose inputs are framed in their own way.
FRAMED = {
    "qwen3-embedding": (CAUSAL, "qwen3", closing_bpe, SPECS["qwen3"][3]),
    "t5gemma": (SEQ2SEQ, "t5gemma", gemma_unigram, {"encoder": _GEMMA, "decoder": _GEMMA, "initializer_range": 0.15}),
    "switch": (SEQ2SEQ, "switch_transformers", t5_unigram, _T5 | {"num_decoder_layers": 2, "num_experts": 2}),
    "mbart": (SEQ2SEQ, "mbart", mbart_unigram, _BART | {"decoder_start_token_id": None}),
}


def build_glm(folder, dropout=True, width=32, layers=2, prefix=""):
    """A checkpoint in the published format: half-precision tensors in a `.bin` file, and no tokenizer.json."""
    backend = _byte_bpe(["<|endoftext|>"])
    backend.model.save(str(folder))
    added = ["<|startofpiece|>", "<|endofpiece|>", "[CLS]", "[MASK]"]
    size = backend.get_vocab_size()
    (folder / "added_tokens.json").write_text(json.dumps({token: size + n for n, token in enumerate(added)}))
    config = {"model_type": "glm", "block_position_encoding": True, "torch_dtype": "float32", "vocab_size": size + 9}
    config |= {"num_layers": layers, "hidden_size": width, "num_attention_heads": 4, "max_sequence_length": 512}
    config |= {f"{part}_dropout_prob": 0.1 * dropout for part in ("embedding", "attention", "output")}
    (folder / "config.json").write_text(json.dumps(config))

    shapes = {"word_embeddings.weight": (size + 9, width)}
    shapes |= {f"transformer.{table}_embeddings.weight": (513, width) for table in ("position", "block_position")}
    parts = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    parts |= {"attention.query_key_value": (3 * width, width), "attention.dense": (width, width)}
    parts |= {"mlp.dense_h_to_4h": (4 * width, width), "mlp.dense_4h_to_h": (width, 4 * width)}
    modules = {f"layers.{n}.{name}": shape for n in range(layers) for name, shape in parts.items()}
    for name, shape in (modules | {"final_layernorm": (width,)}).items():
        shapes |= {f"transformer.{name}.weight": shape, f"transformer.{name}.bias": shape[:1]}
    torch.manual_seed(0)
    tensors = {prefix + name: (0.15 * torch.randn(shape) + ("norm.w" in name)).half() for name, shape in shapes.items()}
    torch.save(tensors | {"out_proj.weight": torch.zeros(2, width).half()}, folder / "pytorch_model.bin")
    return folder


def build(name, folder, dropout=True, **changes):
    if name == "glm":
        return build_glm(folder, dropout)
    auto_class, model_type, make_tokenizer, settings = (SPECS | FRAMED)[name]
    tokenizer, settings = make_tokenizer(), deepcopy(settings)
    if isinstance(tokenizer, bytes):
        (folder / "tokenizer.model").write_bytes(tokenizer)
        settings = settings | {"vocab_size": sentencepiece.SentencePieceProcessor(model_proto=tokenizer).vocab_size()}
    else:
        tokenizer.save_pretrained(folder)
        ids = {key: getattr(tokenizer, key) for key in ("pad_token_id", "bos_token_id", "eos_token_id")}
        ids["vocab_size"] = len(tokenizer)
        parts = {part: settings[part] | ids for part in ("encoder", "decoder", "text_config") if part in settings}
        settings = settings | parts | ({} if "text_config" in parts else ids)
    config = transformers.AutoConfig.for_model(model_type, **settings | changes)
    for key, value in config.to_dict().items():
        if not dropout and "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    torch.manual_seed(0)
    getattr(transformers, auto_class).from_config(config).save_pretrained(folder)
    return folder
