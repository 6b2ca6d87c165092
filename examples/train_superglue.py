"""Fine-tune a model through a cloze on a SuperGLUE or GLUE task.

python examples/train_superglue.py --task qqp --train datasets/QQP/train.tsv --dev datasets/QQP/dev.tsv

deepspeed --num_gpus 2 examples/train_superglue.py --task qqp --train datasets/QQP/train.tsv \\
    --model THUDM/glm-10b --precision fp16 --model-parallel-size 2 --deepspeed-config deepspeed.json
"""

import argparse

from flagprompt import fit, load_task

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--task", default="qqp")
parser.add_argument("--train", required=True)
parser.add_argument("--dev")
parser.add_argument("--model", default="FacebookAI/roberta-base")
parser.add_argument("--out", default="run")
parser.add_argument("--pattern", type=int, default=0)
parser.add_argument("--epochs", type=float, default=2)
parser.add_argument("--batch-size", type=int, default=1)
parser.add_argument("--precision", default="auto")
parser.add_argument("--checkpoint-activations", action="store_true")
parser.add_argument("--resume", action="store_true")
parser.add_argument("--overwrite", action="store_true")
parser.add_argument("--model-parallel-size", type=int)
parser.add_argument("--deepspeed-config")
parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the deepspeed launcher adds it
arguments = parser.parse_args()

task = load_task(arguments.task)
fit(
    task,
    task.read(arguments.train),
    dev=task.read(arguments.dev) if arguments.dev else None,
    method="finetune",
    model=arguments.model,
    pattern=arguments.pattern,
    epochs=arguments.epochs,
    batch_size=arguments.batch_size,
    precision=arguments.precision,
    checkpoint_activations=arguments.checkpoint_activations,
    eval_interval=1000 if arguments.dev else None,
    log_interval=1,
    save_dir=arguments.out,
    resume=arguments.resume,
    overwrite=arguments.overwrite,
    model_parallel_size=arguments.model_parallel_size,
    deepspeed_config=arguments.deepspeed_config,
)
