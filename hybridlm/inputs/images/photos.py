"""Decodes a photo and cuts it into patches. An opaque 8-bit one gets those of transformers' image processor.

That processor is not used, as it tells an image's size only after all the work, and returns 24 bytes a pixel.
"""

import hashlib
import io
import threading
from collections.abc import Callable
from functools import partial
from weakref import WeakValueDictionary

import numpy as np
from PIL import Image

from hybridlm.inputs.budget import Budget, Interrupted
from hybridlm.inputs.images.appearance import as_shown, check_array, from_array
from hybridlm.inputs.images.files import MAX_PIXELS, corrupt, open_header, read_file
from hybridlm.inputs.images.metadata import strip_metadata
from hybridlm.inputs.images.prepared import PendingImage, PreparedImage
from hybridlm.inputs.images.settings import CHANNELS, MAX_ASPECT_RATIO, ImageSettings

_BYTES_PER_SECOND = 200e6
_PIXELS_PER_SECOND = 30e6
_SCANS_PER_PASS = 20


class PhotoReader:
    """Safe to call from several threads. Open requests with the same photo and salt share one prepared copy."""

    def __init__(self, settings: ImageSettings, *, allow_paths: bool) -> None:
        self._settings = settings
        self._allow_paths = allow_paths
        self._in_use: WeakValueDictionary[tuple[object, ...], PreparedImage] = WeakValueDictionary()
        self._in_use_lock = threading.Lock()
        self._callers_image_lock = threading.Lock()

    def open(self, source: object, salt: str | None, budget: Budget) -> PendingImage:
        if isinstance(source, np.ndarray):
            check_array(source)
            size = source.shape[1], source.shape[0]
            return self._pending(size, lambda: self._prepare_callers_image(from_array(source), salt))
        if isinstance(source, Image.Image):
            return self._pending(source.size, partial(self._prepare_callers_image, source, salt))
        data = read_file(source, allow_paths=self._allow_paths)
        budget.spend(len(data) / _BYTES_PER_SECOND)
        key, file = (salt, hashlib.sha256(data).digest()), strip_metadata(data, budget)
        header = open_header(file, budget)
        # A progressive JPEG goes over the whole image once for each of its scans, of which it may have any number.
        scans = file.content.count(b"\xff\xda") if header.info.get("progressive") else 0
        passes = 0 if key in self._in_use else 1 + scans / _SCANS_PER_PASS
        return self._pending(header.size, partial(self._shared, key, partial(self._decode, data, budget)), passes)

    def _pending(self, size: tuple[int, int], prepare: Callable[[], PreparedImage], passes: float = 1) -> PendingImage:
        num_tokens = self._count_tokens(*size)
        pixels = max(size[0] * size[1], num_tokens * self._settings.patch.token_side**2)
        return PendingImage(num_tokens, prepare, passes * pixels / _PIXELS_PER_SECOND)

    def _count_tokens(self, width: int, height: int) -> int:
        """From the size alone. An EXIF rotation may swap the sides, which leaves the count as it is."""
        if not 0 < width * height <= MAX_PIXELS:
            raise ValueError(f"It is {width} by {height} pixels, but an image must have from 1 to {MAX_PIXELS:,}.")
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise ValueError(
                f"It is {width} by {height} pixels, but one side may be at most {MAX_ASPECT_RATIO} times the other."
            )
        rows, columns = self._settings.grid(height, width)
        return rows * columns

    def _decode(self, data: bytes, budget: Budget) -> PreparedImage:
        """Strips the file again, or a prompt that has it many times would hold as many copies."""
        rgb = _read_pixels(open_header(strip_metadata(data, budget), budget))
        budget.spend()
        return self._cut(rgb)

    def _prepare_callers_image(self, image: Image.Image, salt: str | None) -> PreparedImage:
        # Pillow reads an opened file at the first use of its pixels, and two threads would both try.
        with self._callers_image_lock:
            rgb = _read_pixels(image)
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
    if isinstance(source, np.ndarray):
        check_array(source)
        source = from_array(source)
    if not isinstance(source, Image.Image):
        return read_file(source, allow_paths=True)
    rgb, buffer = _read_pixels(source).copy(), io.BytesIO()
    rgb.info.clear()  # what is left of its metadata has been applied
    rgb.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _read_pixels(image: Image.Image) -> Image.Image:
    try:
        return as_shown(image)
    except Interrupted:
        raise
    except Exception as error:
        if getattr(image, "fp", True) is None and isinstance(error, AssertionError):
            raise ValueError("Its file was closed before its pixels were read. Call its load() first.") from None
        raise corrupt(error) from None
