"""How the joint family takes pictures."""

import base64
import io

import numpy as np
import pytest
import released
import torch
from PIL import Image
from released import distributions

from openjev import Choice, OpenJevModel, RequestError
from openjev.packing_openjev import Batch
from openjev.questions_openjev import parse_request

PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 70, 3), dtype=np.uint8))


@pytest.fixture(scope="module")
def ask():
    model = released.golden("clef")
    return lambda *images: distributions(model.decide("", {"q": Choice("?", ["a", "b"])}, images=images))["q"]


def saved(image, **settings):
    image.save(file := io.BytesIO(), "PNG", **settings)
    return file.getvalue()


def test_every_form_of_one_picture_gives_one_answer(ask):
    data, exif = saved(PICTURE), Image.Exif()
    exif[0x0112] = 3  # upside down
    text = base64.b64encode(data).decode()
    expected = ask(PICTURE)
    for form in (data, text, f"data:image/png;base64,{text}", saved(PICTURE.rotate(180), exif=exif)):
        assert ask(form) == expected
    assert ask(PICTURE.rotate(180)) != expected != ask()


def test_transparency_is_white_and_sixteen_bits_are_scaled(ask):
    assert ask(Image.new("RGBA", (40, 40))) == ask(Image.new("RGB", (40, 40), "white"))
    assert ask(saved(Image.new("I;16", (40, 40), 100 * 257))) == ask(Image.new("L", (40, 40), 100))


def test_a_string_opens_no_file_and_no_address(ask, tmp_path, hub):
    PICTURE.save(tmp_path / "a.png")
    hub.add("user/pictures", tmp_path)
    address = f"{hub.url}/user/pictures/resolve/main/a.png"
    for source in (str(tmp_path / "a.png"), tmp_path / "a.png", address, saved(PICTURE)[:200], b"", 7):
        with pytest.raises(RequestError, match="image 1 cannot be read") as error:
            ask(PICTURE, source)
        assert error.value.path == ("images", 1)
    assert not hub.downloads


@pytest.mark.parametrize("kind", ["TIFF", "GIF"])
def test_a_file_of_several_pages_is_not_cut_to_its_first(ask, kind):
    PICTURE.save(file := io.BytesIO(), kind, save_all=True, append_images=[PICTURE.rotate(180)])
    with pytest.raises(RequestError, match="several pages"):
        ask(file.getvalue())


def test_too_many_pixels_are_refused_from_the_header(ask):
    with pytest.raises(RequestError, match="fewer or smaller"):
        ask(saved(Image.new("1", (5000, 5000)))[:100])


def test_a_fresh_head_on_a_vision_language_model_trains_its_vision_tower():
    model = OpenJevModel.from_backbone(released.GOLDENS / "joint-head/checkpoint", "joint")
    request = parse_request({"state": "", "questions": [Choice("?", ["a", "b"])], "images": [PICTURE]})
    model.train()(Batch.of(model.encode(request).readings), torch.tensor([0])).loss.backward()
    assert model.backbone.model.visual.patch_embed.proj.weight.grad.abs().max() > 0
