# shellcheck shell=bash disable=SC2034
# All that the jobs need to know. Edit it, or give submit.sh a copy.

ACCOUNT=my-account # These two may be empty.
PARTITION=my-gpu-partition
NODES=8

# Paths must be absolute, and the same on all nodes.
VENV=$REPO/.venv
WORK=/scratch/my-name/hive # Gets data/, runs/, logs/, export/ and scores.json.

# Each stage's conversations (a file, folder or quoted glob), and the folder that its image paths start in.
INPUT=([1]=/data/stage1.json [2]=/data/stage2.json [3]=/data/stage3.json)
IMAGES=([1]=/data/images [2]=/data/images [3]=/data/images)
# More words for one stage's `hive-mega preprocess`, such as --input A B, or --exclude '*speech*'.
MORE_INPUT_1=() MORE_INPUT_2=() MORE_INPUT_3=()
# In place of those, data that is preprocessed already, as in ([1]=s3://bucket/stage1 [3]=/data/stage3).
PREPROCESSED=()

RECIPE=paper # Or a YAML file of your own; a relative path starts beside this file.
SETTINGS=() # KEY=VALUE words for all stages, such as precision=fp8.

# After stage 3. Empty queues no such job.
EXPORT=() # Options of `hive-mega export`, such as --precision bf16.
EVAL=() # Options of `hive-mega eval`, such as --input /data/test.json, or with the eval extra --tasks paper.

# Each job and submit.sh start with this, outside any container.
set_up() {
  : # module load cuda/13.2 gcc/13
}

# Your site. Where one is empty, Slurm or the job script decides.
QOS=
TRAIN_TIME= # Of one job. It requeues itself until its stage has finished.
RANKS_PER_NODE=8
GRES= # Such as gpu:h100:8, in place of --gpus-per-node.
EVAL_TIME= # An evaluation that meets its limit starts anew.
PREPROCESS_PARTITION= # For preprocessing and the export, which need no GPU; these two default to those above.
PREPROCESS_QOS=
PREPROCESS_TIME=
NETWORK=() # Variables for the ranks, such as NCCL_SOCKET_IFNAME=ib0 GLOO_SOCKET_IFNAME=ib0 NCCL_IB_HCA=mlx5.
HOST_SUFFIX= # Such as -ib, if the nodes reach each other under other names than Slurm's.

# To run the jobs in an image made from the Dockerfile beside this file.
CONTAINER= # pyxis or apptainer
CONTAINER_IMAGE=
CONTAINER_VENV=/opt/venv
MOUNTS=() # Folders that the jobs read, such as /data. This repository, WORK and HF_HOME come by themselves.

# The rest suits most clusters.
TRAIN_OPTIONS=(--gpus-per-node="$RANKS_PER_NODE" --exclusive --mem=0) # More words for sbatch.
PREPROCESS_TASKS=16
PREPROCESS_OPTIONS=(--cpus-per-task=16 --mem=32G)
MAX_ATTEMPTS=3 # Starts in a row from one checkpoint, after which a job gives up.
