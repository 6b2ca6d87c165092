#!/bin/bash
# Trains on a SLURM cluster with one task for each GPU, so it needs no launcher and no ssh.
# The script's arguments go to `flagprompt train`:
#
#   sbatch examples/slurm.sh --task qqp --train datasets/QQP/train.tsv --model models/glm-10b --method finetune \
#       --out runs/qqp --model-parallel-size 4 --deepspeed-config deepspeed.json
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00
#SBATCH --requeue
# Five minutes before the time is up, the tasks save a checkpoint and stop.
#SBATCH --signal=TERM@300
set -eu

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export MASTER_ADDR MASTER_PORT

status=0
srun --kill-on-bad-exit flagprompt train --resume "$@" || status=$?
# Status 75 means that training saved a checkpoint and stopped, so the requeued script resumes from there.
if [ "$status" -eq 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
