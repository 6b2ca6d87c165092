"""`flagprompt predict` on a file and on one ten times as long: its time after start-up, and its peak memory."""

import csv
import tempfile
from itertools import cycle, islice
from pathlib import Path

import transformers

from common import parser, print_machine, report, run_command
from flagprompt import ClozeClassifier
from flagprompt.methods.auto.candidates import SMALL_ENCODER

TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}


def predict(folder, texts, count):
    with (folder / "rows.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(islice(cycle(texts), count))])
    return run_command("predict", "--run", folder / "run", "--data", folder / "rows.csv", "--out", folder / "out.csv")


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--rows", type=int, default=20_000)
    options = arguments.parse_args()
    print_machine()
    with (options.data / "fewshot/agnews/train-0.csv").open(encoding="utf-8", newline="") as file:
        texts, labels = zip(*list(csv.reader(file))[1:], strict=True)
    with tempfile.TemporaryDirectory() as name:
        # With a tiny network, all that is measured is what flagprompt does around it.
        folder = Path(name)
        config = transformers.AutoConfig.from_pretrained(SMALL_ENCODER, **TINY)
        transformers.AutoModel.from_config(config).save_pretrained(folder / "model")
        transformers.AutoTokenizer.from_pretrained(SMALL_ENCODER).save_pretrained(folder / "model")
        ClozeClassifier(embedding_model=str(folder / "model")).fit(texts, labels).save(folder / "run")
        (start, _), short, long = (predict(folder, texts, count) for count in (1, options.rows, 10 * options.rows))
    time_ratio, memory_ratio = (long[0] - start) / (short[0] - start), long[1] / short[1]
    report("rows a second", f"{10 * options.rows / (long[0] - start):.0f}")
    report("time for ten times the rows", f"{time_ratio:.1f}x", "10x, within a tenth", time_ratio <= 11)
    report(
        "peak memory", f"{memory_ratio:.2f}x ({short[1]:.0f}, {long[1]:.0f} MB)", "1x, within 2%", memory_ratio <= 1.02
    )


if __name__ == "__main__":
    main()
