# shellcheck shell=bash disable=SC2034
# Sourced by submit.sh and by every job, once REPO and HIVE_SETTINGS are set.

# shellcheck source=examples/slurm/settings.sh
source "$HIVE_SETTINGS"
export PATH=$VENV/bin:$PATH HF_HOME=${HF_HOME:-$WORK/hub}
# The jobs run in another folder than submit.sh.
if [[ ! $RECIPE =~ ^(tiny|small|paper|[/~].*)$ ]]; then RECIPE=$(dirname "$HIVE_SETTINGS")/$RECIPE; fi

data_of() { echo "$WORK/data/stage$1"; }
run_of() { echo "$WORK/runs/stage$1"; }

# Sets ARGUMENTS to what training and the preflight take for a stage, besides its number.
set_arguments() {
  local word
  ARGUMENTS=(--recipe "$RECIPE")
  for word in "${SETTINGS[@]}"; do # Later stages start from the one before, encoder included.
    if (($1 == 1)) || [[ $word != model.*init=* ]]; then ARGUMENTS+=("$word"); fi
  done
  ARGUMENTS+=("data.train=$(data_of "$1")" "run.dir=$(run_of "$1")")
  if (($1 > 1)); then ARGUMENTS+=("model.init=$(run_of $(($1 - 1)))"); fi
}

# Runs a Python program on all ranks, under one deepspeed launcher per node.
on_all_ranks() {
  srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpu-bind=none --kill-on-bad-exit \
    bash "$REPO/examples/slurm/node.sh" "$RANKS_PER_NODE" "$@"
}
