"""On COPA, summed answer log-probabilities against lm-evaluation-harness's for the same tokens.

Needs `pip install "lm_eval[hf]"` beside flagprompt, best in an environment of its own.
"""

import torch
from lm_eval.models.huggingface import HFLM
from msgspec.structs import replace
from safetensors.torch import load_file

from common import parser, report
from flagprompt import ClozeModel, collate_strategy, load_task


def largest_difference(name, rows):
    task, model = load_task("copa"), ClozeModel.from_pretrained(name)
    batch = collate_strategy(task, model.tokenizer, replace(task.pvp(2), score="sum"))(rows)
    with torch.no_grad():
        ours = model(batch).scores.flatten()
    # The harness loads its own copy of the model.
    harness = HFLM(str(model.source.folder), device="cpu", dtype="float32", batch_size=1, use_kernels=False)
    # It then ties the output matrix to the embeddings, which is wrong for FLAN-T5, so the checkpoint's is put back.
    stored = load_file(model.source.folder / "model.safetensors")
    if "lm_head.weight" in stored:
        harness.model.lm_head.weight = torch.nn.Parameter(stored["lm_head.weight"])
    requests = [(None, record.before, list(answer)) for record in batch.records for answer in record.answers]
    theirs = torch.tensor([score for score, _ in harness._loglikelihood_tokens(requests, disable_tqdm=True)])
    return float((ours - theirs).abs().max())


if __name__ == "__main__":
    copa = load_task("copa").read(parser(__doc__).parse_args().data / "superglue/COPA/val.jsonl")
    for model_name in ("openai-community/gpt2", "google/flan-t5-small"):
        difference = largest_difference(model_name, copa)
        report(f"{model_name}, largest of {2 * len(copa)} differences", f"{difference:.1e}", "1e-3", difference < 1e-3)
