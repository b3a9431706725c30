#!/usr/bin/env bash
# One seqtool command on several nodes, through torchrun. With seqtool's environment active:
#
#   sbatch --nodes=2 --gpus-per-node=8 scripts/torchrun.sbatch eval-ppl +data=books.jsonl output.dir=books
#
# Two minutes before the time limit it saves and requeues itself, and output.dir lets it resume.
#SBATCH --job-name=seqtool
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# A requeue sends SIGTERM, which torchrun passes on. It would not pass on the warning itself.
trap 'scontrol requeue "$SLURM_JOB_ID"' USR1

# A rank for each GPU. Without GPUs, set RANKS_PER_NODE.
srun --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" torchrun \
  --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" \
  --rdzv-endpoint "$first_node:$((20000 + SLURM_JOB_ID % 10000))" \
  -m seqtool "$@" &

# In the background, since bash runs a trap only between commands. A trap ends the first wait.
wait $! || wait $!
