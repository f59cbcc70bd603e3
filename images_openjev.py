"""Reads the pictures of a request, for a Qwen3.5 vision-language backbone."""

from __future__ import annotations

import base64
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import transformers
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.utils import is_vision_available

from .questions_openjev import RequestError

if is_vision_available():
    from PIL import Image, ImageOps

# Pillow reads more, but some of its other readers start outside programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
# The settings of Qwen3.5's own processor. The two "edges" are the least and the greatest area in pixels.
PROCESSOR = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": {"shortest_edge": 2**16, "longest_edge": 2**24}}
_DATA_URL = re.compile(r"\Adata:image/[^,]*;base64,", re.IGNORECASE)


def sees_images(config: PreTrainedConfig) -> bool:
    return config.model_type == "qwen3_5"


@dataclass(eq=False)
class Patches:
    """The images of one row, as the backbone takes them."""

    pixel_values: Tensor  # [patches, values]
    image_grid_thw: Tensor  # [images, 3]


class ImageReader:
    """Turns a request's images into patches, and into the tokens that hold their places in the row."""

    def __init__(self, config: PreTrainedConfig, settings: Mapping[str, Any]) -> None:
        if not is_vision_available():
            raise RequestError("reading images needs Pillow; run `pip install pillow`", ("images",))
        vision = config.vision_config
        sizes = {
            "patch_size": vision.patch_size,
            "merge_size": vision.spatial_merge_size,
            "temporal_patch_size": vision.temporal_patch_size,
        }
        self.config = config
        self.processor = transformers.Qwen2VLImageProcessorPil(**PROCESSOR | sizes | dict(settings))

    def __call__(self, sources: Sequence[Any], limit: int) -> tuple[list[int], Patches]:
        """Sizes come from the headers, so images that make more than `limit` tokens are refused before decoding."""
        ids: list[int] = []
        images = []
        for index, source in enumerate(sources):
            with _blaming(index):
                images.append(image := _open(source))
                patches = self.processor.get_number_of_image_patches(image.height, image.width, {})
            pads = [self.config.image_token_id] * (patches // self.processor.merge_size**2)
            ids += [self.config.vision_start_token_id, *pads, self.config.vision_end_token_id]
            if len(ids) > limit:
                found = f"the images make at least {len(ids):,} tokens, and there is room for {limit:,}"
                raise RequestError(f"{found}; send fewer or smaller ones", ("images",), "tokens")
        for index, image in enumerate(images):
            with _blaming(index):
                images[index] = _upright_rgb(image)
        return ids, Patches(**self.processor(images, return_tensors="pt"))


def decode_image(text: str) -> bytes:
    """The file in a data URL or base64. A string is never opened, so a request cannot name a path or a host."""
    return base64.b64decode("".join(_DATA_URL.sub("", text).split()), validate=True)


def _open(source: Any) -> Any:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, str):
        source = decode_image(source)
    image = Image.open(io.BytesIO(source), formats=FORMATS)
    if getattr(image, "is_animated", False) and image.format != "MPO":  # A camera's further frames are previews.
        raise ValueError("it has several pages or frames, and each must be an image of its own")
    return image


def _upright_rgb(image: Any) -> Any:
    """As a viewer shows it: turned as its EXIF data says, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow's conversion would clip these to white.
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextmanager
def _blaming(index: int) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, SyntaxError, ZeroDivisionError, Image.DecompressionBombError) as error:
        cause = "its format is not known" if isinstance(error, Image.UnidentifiedImageError) else error
        raise RequestError(
            f"image {index} cannot be read ({cause}); give a PIL image, or the bytes or data URL of a file in one of "
            f"{', '.join(FORMATS)}. Paths and web addresses are never opened",
            ("images", index),
        ) from None
