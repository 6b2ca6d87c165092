"""Reads and encodes a QQP file, in a process of its own so that its peak memory is known. Prints JSON."""

import csv
import json
import re
import sys
from itertools import islice
from pathlib import Path

from common import seconds
from flagprompt import ClozeModel, collate_strategy, load_task

LOOP_ROWS = 50_000

task, adapter, kept = load_task("qqp"), ClozeModel.from_pretrained(sys.argv[2]).tokenizer, []


def loop():
    with Path(sys.argv[1]).open(encoding="utf-8", newline="") as file:
        for row in islice(csv.DictReader(file, delimiter="\t"), LOOP_ROWS):
            text = f"{row['question1']} Do you mean {row['question2']} <mask>."
            kept.append(adapter.vocabulary.tokenizer(text, truncation=True, max_length=256)["input_ids"])


taken = seconds(lambda: kept.extend(collate_strategy(task, adapter, max_length=256).encode(task.read(sys.argv[1]))))
peak, rows = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024, len(kept)
kept.clear()
print(json.dumps([taken, seconds(loop) * rows / LOOP_ROWS, peak]))
