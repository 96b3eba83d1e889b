"""Turns an image of any mode into what a viewer shows: upright, 8-bit RGB, on a white ground."""

from contextlib import suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_XMP_KEYS = ("xmp", "XML:com.adobe.xmp")


def as_shown(image: Image.Image) -> Image.Image:
    """Reads the pixels. The result is `image` itself if that needs no change, so it must not be written to."""
    _fit_colour_key(image)
    image.load()
    shown = _on_white(_with_eight_bits(image))
    turn = _find_turn(image)
    return shown if turn is None else shown.transpose(turn)


def check_array(array: np.ndarray) -> None:
    has_shape = array.ndim == 2 or (array.ndim == 3 and 1 <= array.shape[2] <= 4)
    if not has_shape or array.dtype.kind not in "buif":
        raise ValueError(
            "An array must hold numbers, as [height, width] or as [height, width, channels] with up to 4 channels, "
            f"not {array.dtype} {list(array.shape)}."
        )


def from_array(array: np.ndarray) -> Image.Image:
    """The channels are grey or RGB, and then alpha if there is one more."""
    planes = np.atleast_3d(array)
    if planes.dtype != np.uint8:
        colours = 1 if planes.shape[2] < 3 else 3
        planes = np.dstack([_to_bytes(part) for part in np.split(planes, [colours], axis=2) if part.size])
    return Image.fromarray(planes[..., 0] if planes.shape[2] == 1 else planes)


def _fit_colour_key(image: Image.Image) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but leaves its transparent colour at the depth of the file."""
    key, tiles = image.info.get("transparency"), getattr(image, "tile", None)
    if image.format != "PNG" or not tiles:
        return
    stored_as = tiles[0].args
    if stored_as in ("L;2", "L;4") and isinstance(key, int) and key <= (white := 2 ** int(stored_as[2]) - 1):
        image.info["transparency"] = key * 255 // white
    elif stored_as == "RGB;16B" and isinstance(key, tuple):
        image.info["transparency"] = tuple(value >> 8 for value in key)


def _with_eight_bits(image: Image.Image) -> Image.Image:
    """Only grey needs it: Pillow has no deep colour, and narrows that as it reads."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    tags: Any = getattr(image, "tag_v2", {})
    grey = _to_bytes(values, 4095 if tags.get(ExifTags.Base.BitsPerSample) == (12,) else None)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # white is zero
        grey = 255 - grey
    if isinstance(key := image.info.get("transparency"), int):
        grey[values == key] = 255
    return Image.fromarray(grey)


def _to_bytes(values: np.ndarray, white: float | None = None) -> np.ndarray:
    black, white = (0, white) if white else _find_range(values)
    with np.errstate(over="ignore"):
        levels = values.astype(np.result_type(values.dtype, np.float32))
        levels -= black
        levels *= 255 / (white - black)
    return np.nan_to_num(levels, copy=False, nan=255).clip(0, 255, out=levels).round(out=levels).astype(np.uint8)


def _find_range(values: np.ndarray) -> tuple[float, float]:
    """The values of black and white. Floats and wide integers do not say what theirs are, so their values decide."""
    if values.dtype.kind == "b":
        return 0, 1
    if values.dtype.kind == "u" and values.dtype.itemsize == 2:
        return 0, 65535
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    for white in (1, 255, 65535) if values.dtype.kind == "f" else (255, 65535):
        if -high / 4 <= low and high <= white * 5 / 4:  # resizing and sharpening overshoot
            return 0, white
    return (low, high) if low < high else (min(low, 0), max(high, 0))


def _on_white(image: Image.Image) -> Image.Image:
    # Many programs write a BMP's fourth byte as zero, and viewers show such a file as opaque.
    alpha_is_unused = image.format == "BMP" and image.mode == "RGBA" and not image.getchannel("A").getbbox()
    has_key = image.info.get("transparency") is not None and not isinstance(image.info["transparency"], str)
    has_alpha = image.mode in ("RGBA", "RGBa", "LA", "La", "PA") or (image.palette and image.palette.mode == "RGBA")
    if alpha_is_unused or not (has_key or has_alpha):
        return image if image.mode == "RGB" else image.convert("RGB")
    if image.mode != "RGBA":
        image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    ground = Image.new("RGB", image.size, "white")
    ground.paste(image, mask=image)
    return ground


def _find_turn(image: Image.Image) -> Image.Transpose | None:
    """EXIF decides, and else XMP. Either counts as absent if it cannot be read, for which Pillow raises anything."""
    only_xmp = Image.Image()
    only_xmp.info = {key: image.info[key] for key in _XMP_KEYS if key in image.info}
    for source in (image, only_xmp):
        with suppress(Exception):
            return _TURNS.get(source.getexif()[ExifTags.Base.Orientation])
    return None
