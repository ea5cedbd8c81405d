#!/bin/bash
# As an array, encodes one part of a stage's data; as a plain job, merges the parts: preprocess.sbatch STAGE
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
# shellcheck source=examples/slurm/common.sh
source "$REPO/examples/slurm/common.sh"
stage=$1

options=(--merge "$PREPROCESS_TASKS")
if [[ -v SLURM_ARRAY_TASK_ID ]]; then options=(--task "$SLURM_ARRAY_TASK_ID/$PREPROCESS_TASKS"); fi
# All stages must spell alike. Where the first one's data is in a store, the recipe's tokenizer sees to that.
if ((stage > 1)) && [[ -d $(data_of 1) ]]; then options+=(--tokenizer "$(data_of 1)"); fi
more_input="MORE_INPUT_${stage}[@]"
options+=("${!more_input}")

in_one_task preprocess --recipe "$RECIPE" --stage "$stage" "${SETTINGS[@]}" \
  --input "${INPUT[stage]}" --images "${IMAGES[stage]}" --output "$(data_of "$stage")" "${options[@]}"
