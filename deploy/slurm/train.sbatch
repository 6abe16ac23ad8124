#!/usr/bin/env bash
# A job that saves when it is preempted or runs out of time, and resumes when it is requeued:
#   CKPT_TOKEN_FILE=trainer.token sbatch train.sbatch ckpt://store/llama
# The partition needs PreemptMode=REQUEUE, and a GraceTime that is longer than a step and a save.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@180

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

# Without --propagate, the tasks would get the login node's memlock limit.
srun --propagate=NONE python train.py "$@"
status=$?

# 75: it has saved, and has more to do.
((status != 75)) || scontrol requeue "$SLURM_JOB_ID"
exit "$status"
