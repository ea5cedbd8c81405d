#!/bin/bash
# Builds the Transformer Engine of the `te` extra into DIR/site, from NVIDIA's packages, with no CUDA toolkit.
# It is unoptimised, for the null GPU only, and takes a few minutes. Usage: build_te.sh DIR PYTHON
set -euo pipefail
project=$(realpath "$(dirname "$0")/../..")
python=$2
ask() { "$python" -c "import sysconfig; print(sysconfig.$1)"; }
site=$(ask "get_path('purelib')")
version=$(grep -oP 'transformer-engine\[.*\]==\K[0-9.]+' "$project/setup.py")
source=transformer_engine_torch-$version
mkdir -p "$1"
cd "$1"

install() { "$python" -m pip install --quiet --no-deps --upgrade --target "$@"; }
install site "transformer-engine==$version" "transformer-engine-cu13==$version" \
  onnxscript onnx onnx-ir ml_dtypes nvdlfw-inspect importlib-metadata zipp
install curand nvidia-curand # A toolkit has it, and torch brings none.
install headers 'nvidia-cuda-crt==13.0.*' 'nvidia-cuda-cccl==13.0.*'
"$python" -m pip download --quiet --no-deps --no-build-isolation "transformer-engine-torch==$version"
tar xzf "$source.tar.gz"

flags=(-std=c++20 -O0 -w -fPIC -fvisibility=hidden -DUSE_C10D_NCCL -DTORCH_API_INCLUDE_EXTENSION_H
  -DTORCH_EXTENSION_NAME=transformer_engine_torch -I"$(ask "get_path('include')")"
  -I"$site"/torch/include{,/torch/csrc/api/include} -I"$site"/nvidia/{cu13,cudnn,nccl}/include
  -Iheaders/nvidia/cu13/include{,/cccl} -I"$source"/common_headers{,/common,/common/include} -I"$source/csrc")
# torch's headers take most of the time, so they are compiled once.
printf '#include <%s>\n' torch/extension.h torch/torch.h ATen/cuda/CUDAContext.h \
  torch/csrc/distributed/c10d/ProcessGroup.hpp > torch.h
g++ "${flags[@]}" -x c++-header torch.h -o torch.h.gch
find "$source/csrc" -name '*.cpp' | xargs -P "$(nproc)" -I{} g++ "${flags[@]}" -include torch.h -c {} -o {}.o
mapfile -t objects < <(find "$source" -name '*.o')
g++ -shared "${objects[@]}" -L"$site/torch/lib" -lc10 -ltorch -ltorch_cpu -ltorch_python \
  -o "site/transformer_engine/transformer_engine_torch$(ask "get_config_var('EXT_SUFFIX')")"
rm torch.h.gch
