"""Done once, in the server that ranks are forked from."""

from importlib import import_module
from unittest import mock

from hive_mega.console import quiet_libraries

quiet_libraries()
# Megatron asks a GPU for its properties, which starts CUDA, and a fork cannot use it after that.
with mock.patch.multiple("torch.cuda", is_available=lambda: False, get_device_properties=None):
    import_module("megatron.core")
for name in ("hive_mega.cli", "hive_mega.train.start", "streaming"):
    import_module(name)
