#!/bin/bash
# Scores the last stage's model on one node's GPUs.
#SBATCH --time=24:00:00
set -euo pipefail
# shellcheck source=examples/slurm/common.sh
source "$REPO/examples/slurm/common.sh"

# Benchmarks download their data. The report grows result by result, and gets its name once it is whole.
OFFLINE=${HF_HUB_OFFLINE:-0} on_all_ranks --no_local_rank "$BIN/hive-mega" eval "$(run_of 3)" "${EVAL[@]}" \
  --json "$WORK/scores.unfinished.json"
mv "$WORK/scores.unfinished.json" "$WORK/scores.json"
