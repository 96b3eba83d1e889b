"""Gets at an image file's bytes and its header. Nothing here reaches the network or decodes a pixel."""

import base64
import io
import os
import re
from pathlib import Path
from urllib.parse import unquote_to_bytes

from PIL import Image, UnidentifiedImageError

from hybridlm.inputs.budget import Budget, Interrupted
from hybridlm.inputs.images.metadata import BareFile
from hybridlm.inputs.validation import describe, summarize

MAX_FILE_BYTES = 128 << 20
MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""Pillow knows more, among them some that it reads by running another program."""
_URL = re.compile(r"[a-z][a-z0-9+.-]{1,31}://", re.IGNORECASE)
_MAX_DATA_URL_HEADER = 256
_READS_PER_FILE = 64


def read_file(source: object, *, allow_paths: bool) -> bytes:
    """`source` is the file's content, a data URL or a path."""
    if isinstance(source, bytes | bytearray | memoryview):
        _check_file_size(memoryview(source).nbytes)
        return bytes(source)
    if not isinstance(source, str | os.PathLike):
        forms = "a PIL image, the bytes of a file, a data URL or a path" if allow_paths else "bytes or a data URL"
        raise ValueError(f"It must be {forms}, not {describe(source)}.")
    if isinstance(source, str) and source[:5].lower() == "data:":
        return _read_data_url(source)
    if isinstance(source, str) and _URL.match(source):
        raise ValueError("It is a URL, and URLs are never fetched. Send the image itself, as bytes or a data URL.")
    if not allow_paths:
        raise ValueError("It names a path, and this server opens none. Send the image itself, as bytes or a data URL.")
    return _read_path(Path(os.path.expanduser(os.fsdecode(source))))


def open_header(file: BareFile, budget: Budget) -> Image.Image:
    """Reading the result's pixels stops part way if `budget` is cancelled."""
    try:
        image = Image.open(_InterruptibleFile(file.content, budget), formats=FORMATS)
    except Interrupted:
        raise
    except Image.DecompressionBombError:
        raise ValueError(f"It has more than the limit of {MAX_PIXELS:,} pixels. Scale it down.") from None
    except UnidentifiedImageError:
        raise ValueError(
            f"It is corrupt, or in none of the formats {', '.join(FORMATS)}. Convert HEIC. Video is not supported."
        ) from None
    except Exception as error:
        raise corrupt(error) from None
    image.info.update(file.info)
    # A few kilobytes can hold a huge image, which would be decoded from a single read.
    image.decodermaxblock = min(image.decodermaxblock, 256 + len(file.content) // _READS_PER_FILE)
    return image


def corrupt(error: Exception) -> ValueError:
    """Pillow's parsers raise nearly every kind of exception on a damaged file."""
    return ValueError(f"It is corrupt or truncated. {summarize(error)}")


class _InterruptibleFile(io.BytesIO):
    def __init__(self, content: bytes, budget: Budget) -> None:
        super().__init__(content)
        self._budget = budget

    def read(self, size: int | None = -1, /) -> bytes:
        self._budget.spend()
        return super().read(size)


def _read_data_url(url: str) -> bytes:
    header, comma, _ = url[:_MAX_DATA_URL_HEADER].lower().partition(",")
    if not comma:
        raise ValueError("It is not a valid data URL. The form is data:image/jpeg;base64,...")
    if header.startswith("data:video/"):
        raise ValueError("It is a video, and video is not supported.")
    _check_file_size((len(url) - len(header)) * 3 // 4)
    try:
        payload = unquote_to_bytes(url[len(header) + 1 :])
        if not header.endswith(";base64"):
            return payload
        # Encoders break lines, and some leave the padding off or use the alphabet meant for URLs.
        payload = payload.translate(None, b" \t\r\n").rstrip(b"=")
        return base64.b64decode(payload + b"=" * (-len(payload) % 4), altchars=b"-_", validate=True)
    except ValueError as error:
        raise ValueError(f"Its data URL is not valid base64. {summarize(error)}") from None


def _read_path(path: Path) -> bytes:
    try:
        if not path.is_file():  # a pipe or a device might never end
            raise ValueError(f"There is no file {str(path)[:200]!r}.")
        _check_file_size(path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"Cannot read the file {str(path)[:200]!r}: {error.strerror}.") from None


def _check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ValueError(f"Its file is larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")
