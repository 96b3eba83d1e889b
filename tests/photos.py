"""Images and image prompts for the tests. No JAX: the script that records transformers' outputs uses it too."""

import base64
import io

import numpy as np
from PIL import Image

from tests.prompts import tokens
from tests.vision_model import IMAGE_PAD, VISION_END, VISION_START

SLOT = [VISION_START, IMAGE_PAD, VISION_END]


def photo(height, width, seed=0):
    """Blocks of colour under noise, so that neither scaling nor JPEG evens it out."""
    rng = np.random.RandomState(seed)  # the one NumPy generator whose stream never changes
    blocks = rng.randint(0, 200, (height // 12 + 1, width // 12 + 1, 3)).repeat(12, 0).repeat(12, 1)
    return Image.fromarray((blocks[:height, :width] + rng.randint(0, 56, (height, width, 3))).astype(np.uint8))


def file_bytes(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def image_prompt(token_ids, images, *checkpoints, **keys):
    media = {"multi_modal_data": {"image": images}}
    return {"prompt_token_ids": token_ids, "checkpoint_positions": list(checkpoints), **media, **keys}


def recorded_image_prompts():
    """The token ids and images for which tests/data/transformers_images.npz holds transformers' outputs, by name.

    The images have 4 x 7, 6 x 3, 2 x 2 and 13 x 18 tokens. The last is scaled down, and ends inside the tower's fourth
    chunk.
    """
    wide, tall, small, large = photo(130, 210, 1), photo(192, 96, 2), photo(20, 20, 3), photo(600, 830, 4)
    opening = tokens(9, 1) + SLOT + tokens(8, 2)
    return {
        "one": (opening + tokens(5, 3), [wide]),
        "several": (opening + SLOT + SLOT + tokens(6, 4), [wide, tall, small]),
        "large": (opening + SLOT + tokens(3, 5), [wide, large]),
        "other_opening": (tokens(4, 6) + SLOT + tokens(3, 7), [wide]),
        "ends_in_image": ([*opening, VISION_START, IMAGE_PAD], [wide, tall]),
    }


def recorded_chat():
    """The first photo is stored on its side, with an EXIF rotation."""
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = data_url(file_bytes(photo(100, 170, 5), exif=exif))
    question = [{"type": "image", "image": photo(64, 128, 6).convert("L")}, {"type": "text", "text": "And this?"}]
    return [
        {"role": "system", "content": "Answer briefly."},
        {"role": "user", "content": [{"type": "text", "text": "A kettle."}, image_part(turned)]},
        {"role": "assistant", "content": "Red."},
        {"role": "user", "content": question},
    ]


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}
