"""Decodes a photo and cuts it into patches, with the same result as transformers' loader and image processor.

That processor is not used, as it tells an image's size only after all the work, and returns 24 bytes a pixel.
"""

import hashlib
import io
import threading
from collections.abc import Callable
from functools import partial
from weakref import WeakValueDictionary

import numpy as np
from PIL import Image, ImageOps

from hybridlm.inputs.images.files import MAX_PIXELS, corrupt, open_header, read_file
from hybridlm.inputs.images.prepared import PendingImage, PreparedImage
from hybridlm.inputs.images.settings import CHANNELS, MAX_ASPECT_RATIO, ImageSettings


class PhotoReader:
    """Safe to call from several threads. Open requests with the same photo and salt share one prepared copy."""

    def __init__(self, settings: ImageSettings, *, allow_paths: bool) -> None:
        self._settings = settings
        self._allow_paths = allow_paths
        self._in_use: WeakValueDictionary[tuple[object, ...], PreparedImage] = WeakValueDictionary()
        self._in_use_lock = threading.Lock()
        self._callers_image_lock = threading.Lock()

    def open(self, source: object, salt: str | None) -> PendingImage:
        if isinstance(source, np.ndarray):
            source = _from_array(source)
        if isinstance(source, Image.Image):
            return PendingImage(self._count_tokens(source), partial(self._prepare_callers_image, source, salt))
        data = read_file(source, allow_paths=self._allow_paths)
        header = open_header(data)
        return PendingImage(self._count_tokens(header), partial(self._prepare_file, data, salt))

    def _count_tokens(self, image: Image.Image) -> int:
        """From the size alone. An EXIF rotation may swap the sides, which leaves the count as it is."""
        width, height = image.size
        if not 0 < width * height <= MAX_PIXELS:
            raise ValueError(f"It is {width} by {height} pixels, but an image must have from 1 to {MAX_PIXELS:,}.")
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise ValueError(
                f"It is {width} by {height} pixels, but one side may be at most {MAX_ASPECT_RATIO} times the other."
            )
        rows, columns = self._settings.grid(height, width)
        return rows * columns

    def _prepare_file(self, data: bytes, salt: str | None) -> PreparedImage:
        return self._shared((salt, hashlib.sha256(data).digest()), lambda: self._cut(_upright_rgb(open_header(data))))

    def _prepare_callers_image(self, image: Image.Image, salt: str | None) -> PreparedImage:
        # Pillow reads an opened file at the first use of its pixels, and two threads would both try.
        with self._callers_image_lock:
            rgb = _upright_rgb(image)
        return self._shared((salt, rgb.size, hashlib.sha256(rgb.tobytes()).digest()), lambda: self._cut(rgb))

    def _shared(self, key: tuple[object, ...], prepare: Callable[[], PreparedImage]) -> PreparedImage:
        with self._in_use_lock:
            image = self._in_use.get(key)
        image = image or prepare()
        with self._in_use_lock:
            return self._in_use.setdefault(key, image)

    def _cut(self, rgb: Image.Image) -> PreparedImage:
        settings, patch = self._settings, self._settings.patch
        rows, columns = settings.grid(rgb.height, rgb.width)
        pixels = np.asarray(rgb.resize((columns * patch.token_side, rows * patch.token_side), settings.resample))
        tiles = pixels.reshape(rows, patch.merge, patch.side, columns, patch.merge, patch.side, CHANNELS)
        patches = np.ascontiguousarray(tiles.transpose(0, 3, 1, 4, 6, 2, 5)).reshape(-1, CHANNELS, patch.side**2)
        return PreparedImage.of(rows, columns, patches, settings.levels.tobytes())


def as_file(source: object) -> bytes:
    """An image in any form as the content of a file that gives the same pixels, for sending to a server."""
    image = _from_array(source) if isinstance(source, np.ndarray) else source
    if not isinstance(image, Image.Image):
        return read_file(source, allow_paths=True)
    rgb, buffer = _upright_rgb(image), io.BytesIO()
    rgb.info.clear()  # what is left of its metadata has been applied
    rgb.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _upright_rgb(image: Image.Image) -> Image.Image:
    """A copy. As in transformers, an alpha channel is dropped, but a single transparent colour turns white."""
    try:
        upright = ImageOps.exif_transpose(image)
        if isinstance(upright.info.get("transparency"), bytes):
            del upright.info["transparency"]  # a palette's alpha channel, about whose loss Pillow would warn
        rgb = upright if upright.mode == "RGB" else upright.convert("RGB")
        if rgb.info.get("transparency") is None:
            return rgb
        return Image.alpha_composite(Image.new("RGBA", rgb.size, "white"), rgb.convert("RGBA")).convert("RGB")
    except Exception as error:
        if getattr(image, "fp", True) is None and isinstance(error, AssertionError):
            raise ValueError("Its file was closed before its pixels were read. Call its load() first.") from None
        raise corrupt(error) from None


def _from_array(array: np.ndarray) -> Image.Image:
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != CHANNELS:
        raise ValueError(f"An array must be uint8 [height, width, 3], not {array.dtype} {list(array.shape)}.")
    return Image.fromarray(array)
