# An image for the jobs, with Transformer Engine and apex. Building it needs no GPU. In the repository's root:
#   docker build -f examples/slurm/Dockerfile -t hive-mega .
#   enroot import -o hive-mega.sqsh dockerd://hive-mega               # for Pyxis
#   apptainer build hive-mega.sif docker-daemon://hive-mega:latest    # for Apptainer

# Its CUDA must be the one that torch.version.cuda reports.
ARG CUDA=13.2.0
FROM nvidia/cuda:${CUDA}-cudnn-devel-ubuntu24.04
ARG APEX=master

RUN apt-get update && apt-get install --yes --no-install-recommends build-essential git ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
COPY --from=ghcr.io/astral-sh/uv:latest /uv /usr/local/bin/
COPY .python-version README.md requirements.txt setup.py pyproject.toml /src/
COPY hive_mega /src/hive_mega

ENV UV_PYTHON_INSTALL_DIR=/opt/python PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
RUN uv venv --seed --python "$(cat /src/.python-version)" /opt/venv \
    && pip install '/src[eval,stores,wandb]' ninja setuptools wheel \
    && pip install --no-deps mosaicml-streaming==0.13.0

# For H100s and H200s.
RUN NVTE_CUDA_ARCHS=90 pip install --no-build-isolation '/src[te]'
RUN TORCH_CUDA_ARCH_LIST=9.0 APEX_CPP_EXT=1 APEX_CUDA_EXT=1 \
    pip install --no-build-isolation "git+https://github.com/NVIDIA/apex@${APEX}"
