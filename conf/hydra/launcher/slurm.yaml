# Each job of a sweep is a SLURM job, and its tasks are its ranks. See docs/scale.md.
defaults:
  - submitit_slurm

name: seqtool-${hydra.job.name}
timeout_min: 240
signal_delay_s: 300  # so long before the time limit, the job saves and requeues itself
max_num_timeout: 20  # requeues at the time limit
setup:
  # From SLURM 22.05, srun does not inherit this from sbatch.
  - test -z "$SLURM_CPUS_PER_TASK" || export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"
