"""Done once, in the server that ranks are forked from."""

from importlib import import_module

import torch

from hive_mega.console import quiet_libraries

quiet_libraries()
for name in ("hive_mega.cli", "hive_mega.train.start", "streaming"):
    import_module(name)
if not torch.cuda.is_available():  # Megatron would start CUDA, which a fork cannot use after that.
    import_module("hive_mega.parallel.tensor")
