"""The table of speeds in docs/performance.md, as ratios measured in this run."""

import logging

import transformers

import speed_loops
import speed_paths
import speed_peers
from common import parser, print_machine

CASES = {
    case.__name__: case
    for case in (
        *(speed_loops.scoring, speed_loops.int8, speed_loops.training, speed_peers.harness, speed_peers.zero_shot),
        *(
            speed_paths.answers,
            speed_paths.demonstrations,
            speed_paths.one_text,
            speed_paths.start,
            speed_paths.reading,
        ),
    )
}

if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    arguments.add_argument("--harness", default=".venv-harness", help="its environment, which is made if it is missing")
    arguments.add_argument("--scale", type=int, default=1, help="times as many rows for the slow peers")
    options = arguments.parse_args()
    transformers.logging.disable_progress_bar()
    logging.getLogger().addHandler(logging.NullHandler())  # which silences flagprompt's own handler
    print_machine()
    for name in options.cases:
        print(f"\n{CASES[name].__doc__}", flush=True)
        CASES[name](options)
