"""How far the default precision moves probabilities from fp32's where there is bf16. A CPU without it emulates it."""

from common import parser, print_machine, report
from flagprompt import ClozeModel, PromptOptions, ScoringOptions, load_task, zero_shot
from flagprompt.models import hardware

MODELS = ["FacebookAI/roberta-base", "openai-community/gpt2", "google/flan-t5-small"]
FILES = {"sst2": "glue/SST-2/train.tsv", "copa": "superglue/COPA/train.jsonl", "rte": "superglue/RTE/train.jsonl"}


def probabilities(task, model, rows, precision):
    predictor = zero_shot(task, model, PromptOptions(pattern=(0,)), ScoringOptions(precision=precision))
    return [value for prediction in predictor.predict(rows) for value in prediction.probabilities.values()]


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--rows", type=int, default=16)
    arguments.add_argument("models", nargs="*", default=MODELS)
    options = arguments.parse_args()
    print_machine()
    hardware.has_bf16 = lambda device: True
    for name in options.models:
        cloze_model = ClozeModel.from_pretrained(name)
        for task_name, path in FILES.items():
            examples = load_task(task_name).read(options.data / path)[: options.rows]
            exact, rounded = (probabilities(task_name, cloze_model, examples, way) for way in ("fp32", "auto"))
            moved = max(abs(first - second) for first, second in zip(exact, rounded, strict=True))
            report(f"{name} on {task_name}", f"{moved:.3f}", "0.03", moved <= 0.03)
