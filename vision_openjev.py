"""How rows that hold pictures run on a Qwen3.5 vision-language backbone."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .backbones_openjev import Adapter
from .images_openjev import Patches
from .inputs_openjev import Forest, Pack


class WithImages(Adapter):
    """Leaves passes of text to another adapter. A pass with images runs row by row, on the stock forward."""

    def __init__(self, text: Adapter) -> None:
        super().__init__(text.backbone)
        self.text = text

    def plan(self, forest: Forest) -> tuple[Any, list[tuple[int, Patches | None]]]:
        if any(segment.images for segment in forest.segments):
            return None, [(len(segment.ids), segment.images) for segment in forest.segments]
        return self.text.plan(forest), []

    def run(self, pack: Pack) -> Tensor:
        extra, rows = pack.extra
        if not rows:
            return self.text.run(pack._replace(extra=extra))
        lengths, images = zip(*rows, strict=True)
        return torch.cat(list(map(self.run_row, pack.ids.split(lengths), images)))[pack.keep]

    def run_row(self, ids: Tensor, patches: Patches | None) -> Tensor:
        model = self.backbone.base_model
        if patches is None:
            return model.language_model(ids[None], use_cache=False).last_hidden_state[0]
        images = {name: tensor.to(ids.device) for name, tensor in vars(patches).items()}
        kinds = (ids == model.config.image_token_id).int()
        output = model(ids[None], mm_token_type_ids=kinds[None], use_cache=False, **images)
        model.rope_deltas = None  # Kept for generating, and would shift the positions of the next call.
        return output.last_hidden_state[0]
