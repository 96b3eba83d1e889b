"""The command line's --image flag."""

import os
from argparse import ArgumentParser
from typing import Any

_PLACEHOLDER = "<|image_pad|>"
_IMAGE = f"<|vision_start|>{_PLACEHOLDER}<|vision_end|>"


def add_image_flag(parser: ArgumentParser, help: str) -> None:
    parser.add_argument("--image", dest="images", action="append", default=[], metavar="FILE", help=help)


def check_files(paths: list[str]) -> None:
    """Before the model is loaded, which may take minutes."""
    for path in paths:
        if not os.path.isfile(os.path.expanduser(path)):
            raise ValueError(f"There is no file {path!r}. --image takes the path of an image file.")


def prompt_with_images(text: str, paths: list[str]) -> str | dict[str, Any]:
    """The images go to the prompt's placeholders, or before its text if it has none."""
    if not paths:
        return text
    placeholders = "" if _PLACEHOLDER in text else _IMAGE * len(paths)
    return {"prompt": placeholders + text, "multi_modal_data": {"image": paths}}


def content_with_images(text: str, paths: list[str]) -> str | list[dict[str, str]]:
    if not paths:
        return text
    return [*({"type": "image", "image": path} for path in paths), {"type": "text", "text": text}]
