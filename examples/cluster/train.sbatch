#!/usr/bin/env bash
#SBATCH --job-name=dopt
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Gradients inside a node and weights between nodes are in flight together, on two communicators.
export NCCL_LAUNCH_ORDER_IMPLICIT=1

# Two minutes before the time limit, SLURM signals the tasks: they save at one step and put the job back in the queue.
# A requeued job keeps its id, and so finds its checkpoints. The arguments of this script go to the training script.
srun --kill-on-bad-exit python examples/elastic.py \
    --workers "$SLURM_NTASKS" --group-size node --checkpoints "runs/$SLURM_JOB_ID" "$@"
