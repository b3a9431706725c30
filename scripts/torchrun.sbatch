#!/usr/bin/env bash
# One seqtool command on several nodes, through torchrun. With seqtool's environment active:
#
#   sbatch --nodes=2 --gpus-per-node=8 scripts/torchrun.sbatch eval-ppl +data=books.jsonl output.dir=books
#
# Five minutes before the time limit it saves and then requeues itself, and output.dir lets it
# resume. If a step and a checkpoint take longer, raise --signal and the shutdown timeout together.
#SBATCH --job-name=seqtool
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# torchrun kills its ranks this many seconds after it has passed on a signal.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=270

# A rank for each GPU. Without GPUs, set RANKS_PER_NODE.
srun --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" torchrun \
  --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
  --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" \
  --rdzv-endpoint "$first_node:$((20000 + SLURM_JOB_ID % 10000))" \
  -m seqtool "$@" &
step=$!

# A requeue would leave the ranks only seconds, so they get the warning first, through srun.
warned=false
trap 'warned=true; kill -USR1 "$step" || true' USR1

# srun is in the background, since bash runs a trap only between commands. A trap ends a wait.
status=0
wait "$step" || status=$?
if $warned; then
  while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
  scontrol requeue "$SLURM_JOB_ID"
  exit 0
fi
exit "$status"
