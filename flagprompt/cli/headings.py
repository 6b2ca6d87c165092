"""The headings under which `--help` lists a command's flags."""

from typing import Any

from typer.core import TyperCommand

from flagprompt.options import (
    LAUNCHER_OPTIONS,
    AutoOptions,
    DoubtOptions,
    FileOptions,
    MethodOptions,
    PromptOptions,
    TaskOptions,
    TrainingOptions,
)

MAIN, DATA, OUTPUT = "Main options", "Rows and files", "Output"
DRY_RUN = "Estimating the memory"
_TRAINING, _METHODS = "Training weights (all methods but auto and zero-shot)", "The methods pet, ipet and adapet"
# In the order in which they are shown. An option is listed under the last heading that has it.
_HEADINGS = {
    MAIN: frozenset[str](),
    DATA: FileOptions.names(),
    OUTPUT: DoubtOptions.names(),
    "The task, where no task file describes it": TaskOptions.names(),
    "The method auto": AutoOptions.names() | {"distil", "thorough"},
    "Prompts": PromptOptions.names() - {"revision"} | {"demonstrations"},
    _TRAINING: TrainingOptions.names() - {"overwrite", "seed"},
    "Adapters": {"peft", "lora_rank", "lora_alpha", "lora_targets", "lora_dropout", "soft_tokens"},
    _METHODS: MethodOptions.names() - {"demonstrations", "distil", "thorough"},
    "Dev evaluations, logs and checkpoints": {
        *("eval_interval", "best_metric", "log_interval", "tensorboard", "report_to"),
        *("save_interval", "keep_checkpoints", "resume"),
    },
    "Batch size and hardware": {"precision", "device", "batch_size", "micro_batch_size", "checkpoint_activations"},
    "Large models": {"quantization", "device_map", "max_memory"},
    "Under a launcher, such as deepspeed or torchrun": LAUNCHER_OPTIONS,
    DRY_RUN: frozenset[str](),
}


def heading_of(option: str) -> str:
    """The heading for a field of one of the option classes."""
    return next((heading for heading in reversed(_HEADINGS) if option in _HEADINGS[heading]), MAIN)


class CommandWithHeadings(TyperCommand):
    """Lists each flag under its `rich_help_panel`, or else first. Typer does so only with rich, which loads slowly."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {heading: [] for heading in ("Arguments", *_HEADINGS)}
        for parameter in self.get_params(ctx):
            usual = "Arguments" if parameter.param_type_name == "argument" else MAIN
            if record := parameter.get_help_record(ctx):
                sections[getattr(parameter, "rich_help_panel", None) or usual].append(record)
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)
