#!/bin/bash
# Rehearses a stage on as many nodes as it will train on: preflight.sbatch STAGE
#SBATCH --time=00:15:00
set -euo pipefail
# shellcheck source=examples/slurm/common.sh
source "$REPO/examples/slurm/common.sh"

set_arguments "$1"
on_all_ranks --no_local_rank "$BIN/hive-mega" preflight --stage "$1" "${ARGUMENTS[@]}"
