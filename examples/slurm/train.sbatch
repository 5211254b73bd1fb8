#!/usr/bin/env bash
# One torchrun agent on each node. The run folder must be on a file system that all nodes share.
#   sbatch examples/slurm/train.sbatch examples/slurm/llama-70b.yaml data.train=chats.jsonl
# Submitting the same command again resumes, on any number of nodes.
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=24:00:00
# Five minutes before the limit, the ranks get SIGTERM, save one step and stop.
#SBATCH --signal=TERM@300
set -euo pipefail

# Not head, which may close the pipe early and so fail the job.
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# Without this, torchrun kills its ranks 30 seconds after passing SIGTERM on.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280

srun torchrun \
  --nnodes="$SLURM_JOB_NUM_NODES" \
  --nproc-per-node=8 \
  --max-restarts=3 \
  --rdzv-backend=c10d \
  --rdzv-id="$SLURM_JOB_ID" \
  --rdzv-endpoint="$first_node:29500" \
  -m meshloom train "$@"
