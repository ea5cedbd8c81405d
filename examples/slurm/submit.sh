#!/bin/bash
# Queues a whole rerun, each job after what it needs. Run it again to queue what is not done yet.
# Usage: submit.sh [--dry-run | --status] [SETTINGS_FILE]
set -euo pipefail
jobs=$(dirname "$(realpath "$0")")
action=submit files=()
for word; do
  case $word in
  --dry-run | --status) action=${word#--} ;;
  *) files+=("$word") ;;
  esac
done
if ((${#files[@]} > 1)) || [[ ${files[0]:-} == -* ]]; then
  echo "usage: submit.sh [--dry-run | --status] [SETTINGS_FILE]" >&2
  exit 2
fi
REPO=$(realpath "$jobs/../..")
HIVE_SETTINGS=$(realpath -e "${files[0]:-$jobs/settings.sh}")
export REPO HIVE_SETTINGS
# shellcheck source=examples/slurm/common.sh
source "$jobs/common.sh"

# The user's jobs that work in WORK, as: number, name, state, and the nodes or why they wait.
queued() {
  squeue --me --noheader --format='%Z|%i|%j|%T|%R' | while IFS='|' read -r folder id name state place; do
    if [[ $folder -ef $WORK && $name == hive-* ]]; then echo "$id $name $state $place"; fi
  done
}

# submit NAME "JOBS TO WAIT FOR" SBATCH_ARGUMENT... prints the new job's number.
submit() {
  local name=$1 needed id command
  read -ra needed <<<"$2"
  shift 2
  command=(sbatch --parsable --job-name="hive-$name" ${ACCOUNT:+"--account=$ACCOUNT"} --chdir="$WORK"
    --output="logs/$name-%j.log" --export=ALL --kill-on-invalid-dep=yes)
  if ((${#needed[@]})); then command+=("--dependency=afterok$(printf ':%s' "${needed[@]}")"); fi
  if [[ $action == dry-run ]]; then
    printf '%q ' "${command[@]}" "$@" >&3
    echo >&3
    echo "$name"
  else
    id=$("${command[@]}" "$@") || exit
    echo "queued $name as job ${id%%;*}" >&2
    echo "${id%%;*}"
  fi
}

if [[ $action == status ]]; then
  [[ -d $WORK/runs ]] || fail "nothing has been queued in $WORK"
  (cd "$WORK/runs" && hive-mega status stage1 stage2 stage3)
  queued
  exit
fi

# A slip in these would show only after the last stage.
check_words() { python -c 'import sys, hive_mega.cli as cli; cli.parse_arguments(sys.argv[1:])' "$@"; }
[[ -z ${EXPORT[*]} ]] || check_words export RUN --output DIR "${EXPORT[@]}" || fail "that is in EXPORT"
[[ -z ${EVAL[*]} ]] || check_words eval RUN "${EVAL[@]}" || fail "that is in EVAL"
if [[ " ${EVAL[*]}" == *" --tasks"* && -z $CONTAINER && $action == submit ]]; then
  python -m pip show --quiet lmms-eval || fail "EVAL's --tasks needs: pip install -e '.[eval]'"
fi
if [[ $GRES =~ ^gpu:([^,]*:)?([0-9]+)$ ]] && ((BASH_REMATCH[2] != RANKS_PER_NODE)); then
  fail "GRES=$GRES does not give a GPU to each of RANKS_PER_NODE=$RANKS_PER_NODE"
fi
for source in "${PREPROCESSED[@]}"; do
  [[ $source != /* || $source == *[,@]* || -d $source ]] || fail "$source, in PREPROCESSED, is not a folder"
done

if [[ $action == submit ]]; then
  waiting=$(queued)
  [[ -z $waiting ]] || fail "these jobs of this rerun are still queued; wait, or scancel them:"$'\n'"$waiting"
  hive-mega fetch --recipe "$RECIPE" --stage 1 "${SETTINGS[@]}"
  mkdir -p "$WORK"/{logs,data,runs/stage{1,2,3}} "$HF_HOME"
fi
exec 3>&1

on_gpus=(${PARTITION:+"--partition=$PARTITION"} ${QOS:+"--qos=$QOS"} ${GRES:+"--gres=$GRES"} --ntasks-per-node=1)
for word in "${TRAIN_OPTIONS[@]}"; do
  if [[ -z $GRES || $word != --gpus-per-node=* ]]; then on_gpus+=("$word"); fi
done
partition=${PREPROCESS_PARTITION:-$PARTITION} qos=${PREPROCESS_QOS:-$QOS}
on_cpus=(${partition:+"--partition=$partition"} ${qos:+"--qos=$qos"} ${PREPROCESS_TIME:+"--time=$PREPROCESS_TIME"}
  "${PREPROCESS_OPTIONS[@]}")

first_data="" previous="" last=""
for stage in 1 2 3; do
  if [[ -e $(run_of $stage)/finished ]]; then continue; fi
  data=""
  if [[ -z ${PREPROCESSED[stage]:-} && ! -e $(data_of $stage)/hive-dataset.json ]]; then
    parts=$(submit encode$stage "$first_data" --array="0-$((PREPROCESS_TASKS - 1))" "${on_cpus[@]}" \
      "$jobs/preprocess.sbatch" $stage)
    data=$(submit merge$stage "$parts" "${on_cpus[@]}" "$jobs/preprocess.sbatch" $stage)
    if ((stage == 1)); then first_data=$data; fi
  fi
  if [[ -z $previous ]]; then
    previous=$(submit preflight "$data" --nodes="$NODES" "${on_gpus[@]}" "$jobs/preflight.sbatch" $stage)
  fi
  previous=$(submit stage$stage "$previous $data" --nodes="$NODES" ${TRAIN_TIME:+"--time=$TRAIN_TIME"} "${on_gpus[@]}" \
    "$jobs/train.sbatch" $stage)
done
if [[ -n ${EXPORT[*]} && ! -e $WORK/export ]]; then
  last=$(submit export "$previous" "${on_cpus[@]}" "$jobs/export.sbatch")
fi
if [[ -n ${EVAL[*]} && ! -e $WORK/scores.json ]]; then
  last=$(submit eval "$previous" ${EVAL_TIME:+"--time=$EVAL_TIME"} "${on_gpus[@]}" --nodes=1 "$jobs/eval.sbatch")
fi
if [[ -z $previous$last ]]; then echo "all three stages have finished"; fi
