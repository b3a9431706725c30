#!/usr/bin/env bash
# Run a command beside a one-node SLURM cluster of its own: scripts/with_slurm.sh COMMAND...
#
# It needs root, and Debian's slurm-wlm, munge and iproute2. srun listens on every interface, so
# all runs in a network namespace that has only loopback. A process namespace holds the daemons and
# their jobs: none outlives this script, and a cluster that the machine already runs is not touched.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

if [[ ${1:-} != --inside ]]; then
  for program in munged slurmctld slurmd sbatch ip unshare; do
    command -v $program >/dev/null ||
      { echo "There is no $program. Install slurm-wlm, munge and iproute2." >&2; exit 2; }
  done
  unshare --net --pid --fork --mount-proc true 2>/dev/null ||
    { echo "The test cluster needs root, with the right to make namespaces." >&2; exit 2; }
  state=$(mktemp -d /tmp/seqtool-slurm.XXXXXX)  # short: a socket's path holds only 108 bytes
  trap 'rm -rf "$state"' EXIT
  unshare --net --pid --fork --mount-proc --kill-child bash "$0" --inside "$state" "$@"
  exit
fi
state=$2
shift 2

ip link set lo up
ip address add 127.0.0.2/8 dev lo  # with 127.0.0.1 alone, getaddrinfo finds no IPv4
chmod 755 "$state"
mkdir "$state"/{bin,controller,spool}

export SLURM_CONF=$state/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
# A requeued job waits for its old credential to expire.
AuthInfo=socket=$state/munge.socket,cred_expire=5
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/spool
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MailProg=/bin/true
KillWait=5
MinJobAge=3600
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=8000
PartitionName=debug Nodes=ALL Default=YES MaxTime=INFINITE State=UP
CONF

# submitit asks sacct how a job ended, and sacct needs a database. squeue knows as much.
cat >"$state/bin/sacct" <<'SACCT'
#!/bin/sh
echo 'JobID|State|NodeList'
exec squeue --noheader --array --states=all --format='%i|%T|%N'
SACCT
chmod +x "$state/bin/sacct"
PATH=$state/bin:$PATH

daemons=()
start() {
  "$@" >"$state/$1.log" 2>&1 &
  daemons+=($!)
}
await() {
  for _ in {1..300}; do
    eval "$1" && return
    sleep 0.2
  done
  echo "The test cluster did not start." >&2
  tail -n 20 "$state"/*.log >&2
  exit 1
}
trap 'kill "${daemons[@]}" 2>/dev/null; wait' EXIT

mungekey --create --keyfile="$state/munge.key"
start munged --foreground --socket="$state/munge.socket" --key-file="$state/munge.key" \
  --pid-file="$state/munged.pid" --seed-file="$state/munge.seed"
await '[[ -S $state/munge.socket ]]'
start slurmctld -D -c
start slurmd -D -N localhost
await '[[ $(sinfo --noheader --format=%T 2>/dev/null) == idle ]]'

"$@"
