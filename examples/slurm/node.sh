#!/bin/bash
# Starts this node's ranks, without ssh. srun runs it once per node: node.sh BIN HOSTS RANKS PROGRAM ARGUMENT...
set -euo pipefail
export PATH=$1:$PATH
hosts=$2 ranks=$3
shift 3

# Either would kill the launcher, and Slurm would then end the ranks before they have saved.
trap "" USR1 TERM

# On a shared file system, the nodes' compilers would wait for each other's locks.
cache=${SLURM_TMPDIR:-/tmp}/hive-mega-compiled-${SLURM_JOB_UID:-$UID} # In a container all users may be root.
mkdir -m 700 "$cache" 2>/dev/null || true
if [[ ! -O $cache || -L $cache ]]; then
  echo "error: $cache cannot be made, or belongs to another user" >&2
  exit 1
fi
export TORCHINDUCTOR_CACHE_DIR=$cache/inductor TRITON_CACHE_DIR=$cache/triton TRITON_HOME=$cache
export TORCH_EXTENSIONS_DIR=$cache/extensions CUDA_CACHE_PATH=$cache/cuda

hostfile=$cache/hosts-$SLURM_JOB_ID-$SLURM_NODEID
echo "${hosts//$'\n'/ slots=$ranks$'\n'} slots=$ranks" >"$hostfile"
read -r first_node _ <"$hostfile"
exec deepspeed --quiet --no_ssh --hostfile "$hostfile" --node_rank "$SLURM_NODEID" \
  --master_addr "$first_node" --master_port $((20000 + SLURM_JOB_ID % 10000)) "$@"
