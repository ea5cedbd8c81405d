# shellcheck shell=bash disable=SC2034
# Sourced by submit.sh and by every job, once REPO and HIVE_SETTINGS are set.

fail() {
  echo "error: $*" >&2
  exit 1
}

# The settings may leave these out.
PREPROCESSED=() EXPORT=() EVAL=() NETWORK=() MOUNTS=() QOS="" TRAIN_TIME="" EVAL_TIME="" GRES="" HOST_SUFFIX=""
PREPROCESS_PARTITION="" PREPROCESS_QOS="" PREPROCESS_TIME="" CONTAINER="" CONTAINER_IMAGE="" CONTAINER_VENV=/opt/venv
# shellcheck disable=SC2317
set_up() { :; }

# shellcheck source=examples/slurm/settings.sh
source "$HIVE_SETTINGS"
set +u # Sites' module scripts read unset variables.
set_up || fail "set_up ended with status $?"
set -u
export PATH=$VENV/bin:$PATH HF_HOME=${HF_HOME:-$WORK/hub}
# The jobs run in another folder than submit.sh.
if [[ ! $RECIPE =~ ^(tiny|small|paper|[/~].*)$ ]]; then RECIPE=$(dirname "$HIVE_SETTINGS")/$RECIPE; fi

[[ -z ${PREPROCESSED[0]:-} ]] || fail "each of PREPROCESSED needs its stage, as in ([1]=s3://bucket/stage1)"

data_of() { echo "${PREPROCESSED[$1]:-$WORK/data/stage$1}"; }
run_of() { echo "$WORK/runs/stage$1"; }

# A job step is srun "${STEP_OPTIONS[@]}" "${ENTER[@]}" PROGRAM, and finds its programs in BIN.
STEP_OPTIONS=() ENTER=() BIN=$VENV/bin
if [[ -n $CONTAINER ]]; then
  [[ -n $CONTAINER_IMAGE ]] || fail "CONTAINER=$CONTAINER needs a CONTAINER_IMAGE"
  BIN=$CONTAINER_VENV/bin mounts=""
  for folder in "$REPO" "$WORK" "$HF_HOME" "$(dirname "$HIVE_SETTINGS")" "${SLURM_TMPDIR:-/tmp}" "${MOUNTS[@]}"; do
    [[ -n $folder ]] || continue
    [[ $folder != *[,:]* ]] || fail "$folder cannot be mounted, since its name has a comma or a colon"
    [[ $mounts, == *",$folder:"* ]] || mounts+=",$folder:$folder"
  done
  case $CONTAINER in
  pyxis) STEP_OPTIONS=(--container-image="$CONTAINER_IMAGE" --container-mounts="${mounts#,}" --container-workdir="$WORK") ;;
  apptainer) ENTER=(apptainer exec --nv --bind "${mounts#,}" --pwd "$WORK" "$CONTAINER_IMAGE") ;;
  *) fail "CONTAINER=$CONTAINER must be pyxis, apptainer or empty" ;;
  esac
  # The code is this checkout's. An image's own variables beat the job's, so these are set inside it.
  ENTER+=(env "PYTHONPATH=$REPO" "HF_HOME=$HF_HOME" PYTHONNOUSERSITE=1)
elif [[ -n $CONTAINER_IMAGE ]] || [[ -n ${MOUNTS[*]} ]]; then
  fail "CONTAINER_IMAGE and MOUNTS need CONTAINER=pyxis or CONTAINER=apptainer"
fi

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

# Runs hive-mega once, on all of the job's cores. Pyxis would look for a GPU, since the image asks for one.
in_one_task() {
  NVIDIA_VISIBLE_DEVICES=void srun --ntasks=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" "${STEP_OPTIONS[@]}" \
    "${ENTER[@]}" env HF_HUB_OFFLINE=1 "$BIN/hive-mega" "$@"
}

# Runs a Python program on all ranks, under one deepspeed launcher per node. Containers have no scontrol.
on_all_ranks() {
  local hosts
  hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed "s/\$/$HOST_SUFFIX/")
  srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpu-bind=none --kill-on-bad-exit \
    "${STEP_OPTIONS[@]}" "${ENTER[@]}" env "${NETWORK[@]}" "HF_HUB_OFFLINE=${OFFLINE:-1}" \
    bash "$REPO/examples/slurm/node.sh" "$BIN" "$hosts" "$RANKS_PER_NODE" "$@"
}
