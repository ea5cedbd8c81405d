"""The entry point through which `lmms_eval --model hive` finds the plug-in, which it loads only if asked."""

from lmms_eval.models.registry_v2 import ModelManifest

MANIFEST = ModelManifest("hive", simple_class_path="hive_mega.integrations.lmms.plugin.Hive")
