"""How a parent spells an image in tokens, and what its processor's files say of tiling."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, PositiveInt

from hive_mega.data.encoding.tiling import LONGEST_EDGE, Family, Grid
from hive_mega.errors import UserError

FAMILIES: dict[Any, Family] = {"idefics3": "smolvlm", "smolvlm": "smolvlm", "internvl": "internvl"}
# Settings that change no tile, that the processor overrules, or that the encoder reads.
HARMLESS = {
    *("processor_class", "image_processor_type", "chat_template", "transformers_version", "device"),
    *("data_format", "input_data_format", "return_tensors", "default_to_square", "disable_grouping"),
    *("do_convert_rgb", "do_pad", "crop_to_patches", "return_row_col_info"),
    *("video_sampling", "video_processor"),
    *("image_mean", "image_std", "do_normalize", "do_rescale", "rescale_factor"),
}
MOST_ROWS = 6  # That SmolVLM has tokens for.
LANCZOS, BICUBIC = 1, 3  # Pillow's numbers.


class ImageStyle(BaseModel):
    """The defaults are a text model's, whose image token is ours and lies past its vocabulary."""

    model_config = ConfigDict(frozen=True)

    family: Family = "hive"
    token: str = "<|image|>"
    start: str = ""
    end: str = ""
    overview: str = ""  # Precedes SmolVLM's tile of the whole image.
    min_tiles: PositiveInt = 1
    max_tiles: PositiveInt = 1  # The parent's own default.

    @property
    def spellings(self) -> set[str]:
        """Of all tokens that an image may need."""
        return set(re.findall("<[^>]+>", self.spell(Grid(MOST_ROWS, MOST_ROWS))))

    def spell(self, grid: Grid) -> str:
        """With one `token` for each tile."""
        if self.family != "smolvlm":
            return self.start + self.token * grid.tiles + self.end
        rows = [
            "".join(f"{self.start}<row_{row}_col_{each + 1}>{self.token}" for each in range(grid.columns))
            for row in range(1, grid.rows + 1)
        ]
        parts = "\n".join(rows) + "\n\n" if grid.tiles > 1 else ""
        return parts + self.start + self.overview + self.token + self.end


def read_json(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return {**json.loads(file.read_bytes())} if file.is_file() else {}
    except (ValueError, TypeError):
        raise UserError(f"{file} is not a JSON object") from None


def read_image_style(folder: Path, named_tokens: Mapping[str, str]) -> ImageStyle:
    model = read_json(folder / "config.json")
    if not (family := FAMILIES.get(model.get("model_type"))):
        return ImageStyle()
    given = read_json(folder / "processor_config.json")
    given |= given.pop("image_processor", None) or read_json(folder / "preprocessor_config.json")
    given = {key: value for key, value in given.items() if key not in HARMLESS and value is not None}
    try:
        style, implemented = (_smolvlm if family == "smolvlm" else _internvl)(model, given, named_tokens)
    except (KeyError, TypeError, ValueError, ArithmeticError) as error:
        raise UserError(f"the processor in {folder} has a missing or impossible setting: {error}") from None
    for key, value in given.items():
        if value != (only := implemented.get(key, False)):
            hint = (
                f"; with this model and its other settings only {json.dumps(only)} is"
                if key in implemented
                else ""
            )
            raise UserError(
                f"the processor in {folder} sets {key}={json.dumps(value)}, not implemented{hint}"
            )
    return style


def _smolvlm(
    model: Mapping[str, Any], given: dict[str, Any], named: Mapping[str, str]
) -> tuple[ImageStyle, dict[str, Any]]:
    """The style, and the one value that each setting may have. What is free is taken out of `given`."""
    vision = model["vision_config"]
    tile, splits = vision.get("image_size", 224), given.pop("do_image_splitting", True)
    edge = given.get("size", {}).get("longest_edge", 4 * tile)
    side = max(1, min(edge, LONGEST_EDGE) // tile) if splits else 1
    around = named.get("fake_image_token", "<fake_token_around_image>")
    style = ImageStyle(
        family="smolvlm",
        token=named.get("image_token", "<image>"),
        start=around,
        end=around,
        overview=named.get("global_image_token", "<global-img>"),
        max_tiles=side**2,
    )
    return style, {
        "do_resize": True,
        "resample": LANCZOS,
        "size": {"longest_edge": side * tile},
        "max_image_size": {"longest_edge": tile},
        "image_seq_len": (tile // vision.get("patch_size", 32) // model.get("scale_factor", 2)) ** 2,
    }


def _internvl(
    model: Mapping[str, Any], given: dict[str, Any], named: Mapping[str, str]
) -> tuple[ImageStyle, dict[str, Any]]:
    vision = model["vision_config"]
    tile, patch = (_side(vision.get(key, usual)) for key, usual in (("image_size", 448), ("patch_size", 14)))
    style = ImageStyle(
        family="internvl",
        token=named.get("context_image_token", "<IMG_CONTEXT>"),
        start=named.get("start_image_token", "<img>"),
        end=named.get("end_image_token", "</img>"),
        min_tiles=given.pop("min_patches", 1),
        max_tiles=given.pop("max_patches", 12),
    )
    return style, {
        "do_resize": True,
        "resample": BICUBIC,
        "size": {"height": tile, "width": tile},
        "image_seq_length": round(tile // patch * model.get("downsample_ratio", 0.5)) ** 2,
    }


def _side(size: int | list[int]) -> int:
    return size if isinstance(size, int) else size[0]
