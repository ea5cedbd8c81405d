#!/bin/bash
# Starts real Slurm with two nodes on this machine, and runs a command there: tools/local_slurm.sh [COMMAND...]
# The default takes the shipped job scripts through a rerun. Needs root, and Debian's slurm-wlm and munge.
set -euo pipefail
cd "$(dirname "$0")/.."
if (($# == 0)); then set -- python -m pytest tests/cluster/test_slurm.py; fi

if [[ ! -v HIVE_LOCAL_SLURM ]]; then
  if ((EUID != 0)) || ! type munged slurmctld slurmd sbatch ip >/dev/null 2>&1; then
    echo "error: this needs root, and: apt-get install slurm-wlm munge iproute2" >&2
    exit 1
  fi
  HIVE_LOCAL_SLURM=$(mktemp -d)
  export HIVE_LOCAL_SLURM
  trap 'rm -rf "$HIVE_LOCAL_SLURM"' EXIT
  # The daemons listen on every address, so they get a network of their own; all processes end with the command.
  unshare --net --mount --uts --pid --mount-proc --kill-child bash tools/local_slurm.sh "$@"
  exit
fi

state=$HIVE_LOCAL_SLURM
chmod 755 "$state"
ip link set lo up
ip addr add 127.0.0.2/8 dev lo # With only 127.0.0.1, Slurm resolves no name.
printf "%s\n" "127.0.0.1 localhost n1 n2 n1-ib n2-ib $(hostname)" "::ffff:127.0.0.1 mapped-localhost" >"$state/hosts"
mount --bind "$state/hosts" /etc/hosts

export SLURM_CONF=$state/slurm.conf GLOO_SOCKET_IFNAME=lo
cat >"$SLURM_CONF" <<END
ClusterName=local
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=$state/munge.socket
StateSaveLocation=$state/controller
SlurmctldPidFile=$state/controller.pid
SlurmdSpoolDir=$state/%n
SlurmdPidFile=$state/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/pgid
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MpiDefault=none
MailProg=/bin/true
NodeName=n[1-2] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[6820-6821] CPUs=1 Gres=gpu:1
GresTypes=gpu
PartitionName=local Nodes=n[1-2] Default=YES
PartitionName=small Nodes=n[1-2] MaxNodes=1
END
# Slurm hands out a device file for each GPU, and does not ask what it is.
printf "%s\n" "NodeName=n1 Name=gpu File=/dev/null" "NodeName=n2 Name=gpu File=/dev/zero" >"$state/gres.conf"

mungekey --create --keyfile="$state/munge.key"
munged --force --key-file="$state/munge.key" --socket="$state/munge.socket" \
  --pid-file="$state/munge.pid" --log-file="$state/munge.log" --seed-file="$state/munge.seed"
slurmctld -D >"$state/controller.log" 2>&1 &
for node in n1 n2; do slurmd -D -N $node >"$state/$node.log" 2>&1 & done

for _ in {1..60}; do
  if [[ $(sinfo --noheader --format="%D %T" 2>/dev/null) == "2 idle" ]]; then
    "$@"
    exit
  fi
  sleep 1
done
tail "$state"/*.log >&2
echo "error: the two nodes did not come up" >&2
exit 1
