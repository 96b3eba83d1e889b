"""Takes the optional metadata out of an image file before Pillow sees it, so that no fault in it can be fatal.

Pillow refuses a whole file for a damaged colour profile or an oversized comment. Of all the metadata, only the
orientation changes what is shown. A file whose structure cannot be followed is left for Pillow to refuse.
"""

import io
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from PIL import PngImagePlugin

from hybridlm.inputs.budget import Budget

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_PNG_ORIENTATION_KEYWORDS = (b"exif\0", b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")

_JPEG_SEGMENT = re.compile(rb"\xff+([\xc0-\xcf\xdb-\xfe])(..)", re.S)  # any that has a length, up to the first scan
_JPEG_EXIF, _JPEG_XMP = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0"
_JPEG_COLOUR_SPACE = re.compile(rb"\xe0..JFIF\0.{9}|\xee..Adobe.{7}", re.S)

_AVIF_EXIF_ITEM = re.compile(rb"(infe(?:\x02.{7}|\x03.{9}))Exif", re.S)
_AVIF_HEADER_BYTES = 1 << 16

# The tags that say how the pixels are stored, laid out and turned.
_TIFF_PIXEL_TAGS = frozenset(
    {254, 255, 256, 257, 258, 259, 262, 266, 273, 274, 277, 278, 279, 284, 292, 293, 317, 320, 322, 323, 324, 325}
    | {332, 338, 339, 347, *range(512, 522), 529, 530, 531, 532, 32995, 32996, 32997, 32998}
)
_TIFF_XMP, _TIFF_BYTE_TYPES = 700, (1, 7)


class BareFile(NamedTuple):
    content: bytes
    info: dict[Any, Any]
    """What was taken out and may hold the orientation, under the names that Pillow's `Image.info` has for it."""


def strip_metadata(data: bytes, budget: Budget) -> BareFile:
    if data.startswith(_PNG_SIGNATURE):
        return _strip_png(data, budget)
    if data.startswith(b"\xff\xd8"):
        return _strip_jpeg(data, budget)
    if data.startswith(b"RIFF") and data[8:16] == b"WEBPVP8X":
        return _strip_webp(data, budget)
    if data.startswith((b"II", b"MM")):
        with suppress(struct.error, OverflowError):
            return BareFile(_strip_tiff(data), {})
    if data[4:8] == b"ftyp":
        # A decoder skips an item of unknown type. An AVIF's orientation is in its container, whatever its EXIF says.
        header = _AVIF_EXIF_ITEM.sub(rb"\1skip", data[:_AVIF_HEADER_BYTES])
        return BareFile(header + data[_AVIF_HEADER_BYTES:], {})
    return BareFile(data, {})


def _strip_png(data: bytes, budget: Budget) -> BareFile:
    kept, header = bytearray(_PNG_SIGNATURE), b""
    wanted: dict[bytes, bytes] = {}  # the last of each kind, as each may inflate to a megabyte
    for kind, chunk in _png_chunks(data):
        budget.spend()
        if kind[:1].isupper():
            kept += chunk
            header = header or chunk
        elif kind in (b"tRNS", b"eXIf"):
            wanted[kind] = chunk
        elif kind in _PNG_TEXT and chunk.startswith(_PNG_ORIENTATION_KEYWORDS, 8):
            wanted[chunk[8:12]] = chunk
    stream = PngImagePlugin.PngStream(io.BytesIO())
    for chunk in (header, *wanted.values()):  # the header says how to read tRNS
        if zlib.crc32(chunk[4:-4]).to_bytes(4) == chunk[-4:]:
            stream.fp = io.BytesIO(chunk[8:-4])
            with suppress(Exception):
                stream.call(chunk[4:8], 0, len(chunk) - 12)
    return BareFile(bytes(kept), stream.im_info)


def _png_chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    start, kind = len(_PNG_SIGNATURE), b""
    while start + 8 <= len(data) and kind != b"IEND":
        kind, end = data[start + 4 : start + 8], start + 12 + int.from_bytes(data[start : start + 4])
        yield kind, data[start:end]
        start = end


def _strip_jpeg(data: bytes, budget: Budget) -> BareFile:
    kept, start, exif, info = bytearray(data[:2]), 2, bytearray(), {}
    while segment := _JPEG_SEGMENT.match(data, start):
        budget.spend()
        marker, end = segment[1], segment.start(2) + max(2, int.from_bytes(segment[2]))
        is_optional = b"\xe0" <= marker <= b"\xef" or marker == b"\xfe"
        if not is_optional or _JPEG_COLOUR_SPACE.match(data, segment.start(1), end):
            kept += data[start:end]
        elif marker == b"\xe1" and data.startswith(_JPEG_EXIF, segment.end(), end):
            exif += data[segment.end() + len(_JPEG_EXIF) : end]
        elif marker == b"\xe1" and data.startswith(_JPEG_XMP, segment.end(), end):
            info["xmp"] = data[segment.end() + len(_JPEG_XMP) : end]
        start = end
    return BareFile(bytes(kept) + data[start:], info | ({"exif": bytes(exif)} if exif else {}))


def _strip_webp(data: bytes, budget: Budget) -> BareFile:
    kept, start, info = bytearray(b"WEBP"), 12, {}
    length = min(len(data), 8 + int.from_bytes(data[4:8], "little"))
    while start + 8 <= length:
        budget.spend()
        kind, size = data[start : start + 4], int.from_bytes(data[start + 4 : start + 8], "little")
        end = start + 8 + size + size % 2
        if kind in (b"EXIF", b"XMP "):
            info[kind.decode().strip().lower()] = data[start + 8 : start + 8 + size]
        elif kind != b"ICCP":
            kept += data[start:end]
        start = end
    return BareFile(b"RIFF" + len(kept).to_bytes(4, "little") + kept, info)


def _strip_tiff(data: bytes) -> bytes:
    """The first directory shrinks where it lies, so every offset stays true."""
    order = "<" if data.startswith(b"II") else ">"
    is_big = struct.unpack_from(order + "H", data, 2) == (43,)
    offset, count = (struct.Struct(order + code) for code in ("QQ" if is_big else "IH"))
    entry = struct.Struct(order + ("HHQQ" if is_big else "HHII"))
    (start,) = offset.unpack_from(data, offset.size)
    (length,) = count.unpack_from(data, start)
    kept = []
    for index in range(min(length, 1 << 16)):
        tag, kind, size, place = entry.unpack_from(data, start + count.size + index * entry.size)
        is_sound_xmp = tag == _TIFF_XMP and kind in _TIFF_BYTE_TYPES and place + size <= len(data)
        if tag in _TIFF_PIXEL_TAGS or is_sound_xmp:
            kept.append(entry.pack(tag, kind, size, place))
    directory = count.pack(len(kept)) + b"".join(kept) + offset.pack(0)
    return data[:start] + directory + data[start + len(directory) :]
