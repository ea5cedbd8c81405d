#!/bin/bash
# Writes the last stage's model as a folder that transformers opens.
#SBATCH --time=02:00:00
set -euo pipefail
# shellcheck source=examples/slurm/common.sh
source "$REPO/examples/slurm/common.sh"

in_one_task export "$(run_of 3)" --output "$WORK/export" "${EXPORT[@]}"
