"""Parts that would never learn are refused, and settings that would do nothing are named."""

from collections.abc import Iterator

from hive_mega.config import REQUIRED, Config, Request, checked_settings, config_from, settings_of
from hive_mega.config.plan import PlanConfig
from hive_mega.config.training import ValidConfig
from hive_mega.data.corpus import Corpus
from hive_mega.errors import UserError
from hive_mega.planning.depths import merger_shares

NEVER = 1e-6  # A share of the samples.
PLAN_KEYS = tuple(f"plan.{key}" for key in PlanConfig.model_fields)


def check_all_parts_learn(config: Config, corpus: Corpus) -> None:
    if not corpus.has_images and not config.train.trains_backbone:
        raise UserError(
            f"train.parts=connectors would train nothing, since {config.data.train} has no image; "
            "use data with images, or train.parts=all"
        )
    depth, taps, persist = config.depth, config.model.vision.taps, config.model.vision.cues_persist
    learning = [
        tap
        for tap, share in zip(taps, merger_shares(depth, len(taps), persist), strict=True)
        if share > NEVER
    ]
    if len(learning) < len(taps):
        cause = f"depth.fixed={depth.fixed}" if depth.fixed else f"depth.mean={depth.mean:g}"
        cause += f", depth.least={depth.least}" if depth.least > 1 else ""
        kept = learning if min(merger_shares(depth, len(learning), persist), default=0) > NEVER else []
        raise UserError(
            f"with {cause} and depth.grad_window={depth.grad_window}, {len(taps) - len(learning)} of the "
            f"{len(taps)} cue mergers would never get a gradient. Add 'model.vision.taps={kept}', or choose "
            f"depths at which the first {len(taps)} iterations exist and lie within the window; "
            "with model.vision.cues=persistent they need only exist"
        )


def idle_settings(
    request: Request, config: Config, corpus: Corpus, valid: Corpus | None, done: int
) -> Iterator[str]:
    # A recipe serves preprocessing and planning too.
    given = {*request.departures(config), *request.own_recipe.keys() - {"data.tokenizer", *PLAN_KEYS}}
    encoding, data, train = corpus.encoding, config.data, config.train
    is_local = not (corpus.is_remote or (valid and valid.is_remote))
    reasons = {
        ("depth.mean", "depth.sigma", "depth.draw"): config.depth.fixed and "depth.fixed is set",
        ("train.lora_rank", "train.lora_alpha"): not train.trains_backbone
        and "train.parts=connectors freezes the backbone",
        ("train.lora_alpha",): train.trains_backbone and not train.lora_rank and "train.lora_rank is not set",
        ("depth.least",): config.depth.fixed
        and not config.depth.ramp
        and "depth.fixed leaves no other depth",
        ("train.decay",): train.schedule != "wsd" and "train.schedule is not wsd",
        ("train.lr_floor",): train.schedule == "constant" and "the learning rate is constant",
        ("model.fresh_adapter",): (config.model.init and "model.init brings its adapter")
        or (config.model.backbone.family == "llama" and "a Llama's adapter starts by passing e on"),
        ("model.vision.cues",): not config.model.vision.taps and "there are no taps",
        (*(f"valid.{key}" for key in ValidConfig.model_fields), "checkpoint.keep_best"): not valid
        and "there is no data.valid",
        ("checkpoint.keep",): not config.checkpoint.saves and "checkpoint.every is 0",
        ("data.cache_dir", "data.cache_gib", "data.retry_seconds"): is_local and "the data is local",
        ("train.adapter_lr_factor",): not train.trains_backbone and "the adapter is frozen",
        ("train.profile",): 0 < (train.profile or 0) <= done and "that step has been taken",
        ("data.tokenizer",): "training takes the data's own",
        PLAN_KEYS: "only `hive-mega plan` reads them",
        ("data.max_tiles",): data.max_tiles != encoding.max_tiles
        and f"the data was preprocessed with {encoding.max_tiles}",
        ("data.max_tokens",): data.max_tokens > encoding.max_tokens
        and f"the data was cut at {encoding.max_tokens}",
    }
    for keys, reason in reasons.items():
        if reason and (idle := [key for key in keys if key in given]):
            yield f"no effect, since {reason}: {', '.join(idle)}"
    if train.lora and not config.model.init:
        yield "there is no model.init, so the weights that LoRA keeps frozen are random"


def overruled_recipe(request: Request, config: Config) -> list[str]:
    """The keys of a recipe file that have another value, though the user gave none."""
    asked, settings = settings_of(config_from(checked_settings(request.own_recipe))), settings_of(config)
    stated = (key for key, value in request.own_recipe.items() if value not in (None, REQUIRED))
    return [key for key in stated if key not in request.given and asked[key] != settings[key]]
