# shellcheck shell=bash disable=SC2034
# All that the jobs need to know. Edit it, or give submit.sh a copy.

ACCOUNT=my-account
PARTITION=my-gpu-partition
NODES=8

# Paths must be absolute, and the same on all nodes.
VENV=$REPO/.venv
WORK=/scratch/my-name/hive # Gets data/, runs/ and logs/.

# Each stage's conversations (a file, folder or quoted glob), and the folder that its image paths start in.
INPUT=([1]=/data/stage1.json [2]=/data/stage2.json [3]=/data/stage3.json)
IMAGES=([1]=/data/images [2]=/data/images [3]=/data/images)
# More words for one stage's `hive-mega preprocess`, such as --input A B, or --exclude '*speech*'.
MORE_INPUT_1=() MORE_INPUT_2=() MORE_INPUT_3=()

# The rest suits most clusters.
RECIPE=paper # Or a YAML file of your own; a relative path starts beside this file.
SETTINGS=() # KEY=VALUE words for all stages, such as precision=fp8.
RANKS_PER_NODE=8
TRAIN_OPTIONS=(--gpus-per-node="$RANKS_PER_NODE" --exclusive --mem=0) # For sbatch; --time goes here too.
PREPROCESS_TASKS=16
PREPROCESS_OPTIONS=(--cpus-per-task=16 --mem=32G)
MAX_ATTEMPTS=3 # Starts in a row from one checkpoint, after which a job gives up.
