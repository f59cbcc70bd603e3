"""A request's pictures, from our `images` or the SDK's `assets`. They come as bytes: no path or URL is ever opened."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..images_openjev import decode_image
from ..questions_openjev import Path, Request, RequestError

MAX_IMAGES = 16


def read_images(body: Mapping[str, Any], parts: Mapping[str, bytes]) -> tuple[list[bytes], list[str]]:
    """The pictures, those of `assets` first, and the placeholders of those."""
    images, assets = body.get("images"), body.get("assets")
    if not isinstance(images, list | None):
        raise RequestError("'images' must be a list of data URLs", ("images",), "schema")
    if not isinstance(assets, dict | None):
        raise RequestError("'assets' must be an object of images by placeholder", ("assets",), "schema")
    images, assets = images or [], assets or {}
    if (count := len(images) + len(assets)) > MAX_IMAGES:
        raise RequestError(f"there are {count} images and the limit is {MAX_IMAGES}; send fewer", ("images",))
    pictures = [_asset(placeholder, asset, parts) for placeholder, asset in assets.items()]
    pictures += [_decode(image, ("images", index)) for index, image in enumerate(images)]
    return pictures, list(assets)


def number_placeholders(request: Request, placeholders: Sequence[str]) -> Request:
    """Put "image 1" and so on in place of the placeholders, as the model sees all pictures ahead of the text."""
    if not placeholders:
        return request
    labels = {placeholder: f"[image {number}]" for number, placeholder in enumerate(placeholders, 1)}
    pattern = re.compile("|".join(map(re.escape, sorted(labels, key=len, reverse=True))))

    def fill(content: Any) -> Any:
        if isinstance(content, str):
            return pattern.sub(lambda match: labels[match[0]], content)
        if isinstance(content, dict):
            return {key: fill(value) for key, value in content.items()}
        return [fill(value) for value in content] if isinstance(content, list) else content

    questions = []
    for question in request.questions:
        options = [replace(option, description=fill(option.description)) for option in question.options]
        if question.type == "score":  # A level is content. The other types' names identify their options.
            options = [replace(option, name=fill(option.name)) for option in options]
        questions.append(replace(question, instructions=fill(question.instructions), options=tuple(options)))
    return replace(request, state=fill(request.state), questions=tuple(questions))


def _asset(placeholder: str, asset: Any, parts: Mapping[str, bytes]) -> bytes:
    path = ("assets", placeholder)
    if not 0 < len(placeholder) <= 256:
        raise RequestError("an asset's placeholder must have 1 to 256 characters", path, "schema")
    if not isinstance(asset, dict) or asset.get("type") != "image":
        raise RequestError("an asset must be an object whose 'type' is 'image'", path, "schema")
    if (part := asset.get("part")) is None:
        return _decode(asset.get("data_base64"), (*path, "data_base64"))
    if not isinstance(part, str) or part not in parts:
        raise RequestError(f"the form has no part named {part!r:.40}; attach the image", (*path, "part"), "schema")
    return parts[part]


def _decode(text: Any, path: Path) -> bytes:
    try:
        return decode_image(text)
    except (TypeError, ValueError):
        raise RequestError(
            "an image must be a data URL or base64; paths and links are not read", path, "schema"
        ) from None
