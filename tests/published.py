"""Models as they are published: sentence-transformers' folders, and a stand-in for the hub with a cache of its own."""

import json
import shutil
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

COMMIT = "ab" * 20


def change(path, **values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def sentence_encoder(base, folder, *switches, network="", dense=False, prompt=None, include_prompt=True, **settings):
    """A tiny model in the layout that sentence-transformers wrote up to its version 5."""
    shutil.copytree(base, folder / network)
    change(folder / network / "sentence_bert_config.json", **{"max_seq_length": 48, "do_lower_case": False} | settings)
    modules = {"Transformer": network, "Pooling": "1_Pooling"} | ({"Dense": "2_Dense"} if dense else {})
    (folder / "1_Pooling").mkdir()
    pooling = {f"pooling_mode_{name}": name in switches for name in ("mean_tokens", *switches)}
    change(folder / "1_Pooling/config.json", word_embedding_dimension=32, include_prompt=include_prompt, **pooling)
    if dense:
        (folder / "2_Dense").mkdir()
        width, activation = 32 * len(switches), "torch.nn.modules.activation.Tanh"
        change(folder / "2_Dense/config.json", in_features=width, out_features=12, activation_function=activation)
        weight = 0.2 * torch.randn(12, width, generator=torch.Generator().manual_seed(0))
        save_file({"linear.weight": weight, "linear.bias": torch.ones(12) / 4}, folder / "2_Dense/model.safetensors")
    if prompt is not None:
        change(folder / "config_sentence_transformers.json", prompts={"own": prompt}, default_prompt_name="own")
    listed = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate((modules | {"Normalize": "3_Normalize"}).items())
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    return folder


class Hub:
    """Serves one folder under any name. While `error` is set, every request raises it."""

    def __init__(self, folder, cache, monkeypatch):
        self.folder, self.cache, self.error, self.requests = folder, cache, None, 0
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
        monkeypatch.setattr("huggingface_hub.HfApi.model_info", lambda *_, **__: self._listing())
        monkeypatch.setattr("huggingface_hub.snapshot_download", self.download)

    @property
    def files(self):
        return [path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file()]

    def _listing(self):
        self.requests += 1
        if self.error:
            raise self.error
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in self.files])

    def download(self, name, allow_patterns, revision=None):
        repository = self.cache / f"models--{name.replace('/', '--')}"
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs/main").write_text(COMMIT)
        snapshot = repository / "snapshots" / COMMIT
        for file in allow_patterns:
            if not (snapshot / file).exists():
                (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.folder / file, snapshot / file)
        return snapshot

    def download_as_transformers_does(self, name):
        return self.download(name, ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"])
