"""The model sees what a viewer shows, whatever the image's transparency, depth or metadata."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from hybridlm.inputs.budget import Budget, Cancelled, OverBudget
from hybridlm.inputs.images.photos import PhotoReader, as_file
from tests.inputs.support import make_encoder
from tests.inputs.test_images import png_header, settings_of
from tests.photos import SLOT, file_bytes, image_prompt, photo

PHOTO = photo(64, 96)
MARK = np.zeros((64, 96), bool)
MARK[8:24, 16:80] = True
ON_WHITE = np.where(MARK, 0, 255).astype(np.uint8)
ALPHA = 255 - ON_WHITE
CUT_OUT = np.dstack([np.zeros((64, 96, 3), np.uint8), ALPHA])
RAMP = (np.arange(64 * 96) % 256).astype(np.uint8).reshape(64, 96)
DEEP = RAMP.astype(np.uint16) * 257
JUNK = b"This is no metadata of any kind."
XMP = b'<x tiff:Orientation="6"/>'


def digest(source):
    return PhotoReader(settings_of(), allow_paths=False).open(source, None, Budget()).prepare().digest


def opened(data):
    return Image.open(io.BytesIO(data))


def chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def png(depth, colour_type, rows, key):
    """Of a depth that Pillow does not write."""
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 96, 64, depth, colour_type, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"tRNS", key) + pixels + chunk(b"IEND", b"")


def two_blacks():
    """Index 0 is the ground and index 1 the mark."""
    image = Image.frombytes("P", (96, 64), MARK.astype(np.uint8).tobytes())
    image.putpalette([0] * 6)
    return image


def bmp_with_alpha(pixels):
    masks = struct.pack("<4I", 0xFF0000, 0xFF00, 0xFF, 0xFF000000)
    header = struct.pack("<IiiHHI20x", 108, 96, -64, 1, 32, 3) + masks + bytes(52)
    return b"BM" + struct.pack("<I4xI", 122 + pixels.size, 122) + header + pixels[..., [2, 1, 0, 3]].tobytes()


RGBA, LA = Image.fromarray(CUT_OUT), Image.fromarray(CUT_OUT[..., 2:])
SHOWN_AS = {
    **{f"RGBA {form}": (file_bytes(RGBA, form, lossless=True), ON_WHITE) for form in ("PNG", "WEBP", "TIFF")},
    "BMP": (bmp_with_alpha(CUT_OUT), ON_WHITE),
    "BMP with an unused fourth byte": (bmp_with_alpha(np.dstack([RAMP] * 3 + [0 * RAMP])), RAMP),
    "LA": (file_bytes(LA), ON_WHITE),
    "premultiplied": (RGBA.convert("RGBa"), ON_WHITE),
    "premultiplied grey": (LA.convert("La"), ON_WHITE),
    "palette and alpha": (Image.merge("PA", [two_blacks(), Image.fromarray(ALPHA)]), ON_WHITE),
    "RGBA palette": (RGBA.quantize(), ON_WHITE),
    "palette index": (file_bytes(two_blacks(), transparency=0), ON_WHITE),
    "palette alphas": (file_bytes(two_blacks(), transparency=b"\x00\x80"), np.maximum(ON_WHITE, 127)),
    "GIF": (file_bytes(two_blacks(), "GIF", transparency=0, optimize=False), ON_WHITE),
    "grey key": (file_bytes(Image.fromarray(ON_WHITE // 5), transparency=51), ON_WHITE),
    "RGB key": (file_bytes(Image.fromarray(ON_WHITE // 5).convert("RGB"), transparency=(51, 51, 51)), ON_WHITE),
    "4-bit key": (png(4, 0, ON_WHITE[:, ::2] // 5, b"\0\3"), ON_WHITE),
    "16-bit grey key": (png(16, 0, (~MARK * 300).astype(">u2"), struct.pack(">H", 300)), ON_WHITE),
    "16-bit RGB key": (png(16, 2, (~MARK * 0x1234).repeat(3, 1).astype(">u2"), b"\x12\x34" * 3), ON_WHITE),
    "half clear": (np.dstack([0 * RAMP, RAMP]), 255 - RAMP),
    "opaque RGBA": (file_bytes(PHOTO.convert("RGBA")), np.asarray(PHOTO)),
    "RGBA array": (CUT_OUT, ON_WHITE),
    "float RGBA array": (CUT_OUT / 255, ON_WHITE),
    **{f"16-bit {form}": (file_bytes(Image.fromarray(DEEP), form), RAMP) for form in ("PNG", "TIFF")},
    "big-endian": (Image.fromarray(DEEP.astype(">u2")), RAMP),
    "white is zero": (file_bytes(Image.fromarray(DEEP), "TIFF", tiffinfo={262: 0}), 255 - RAMP),
    "16 bits in 32": (Image.fromarray(DEEP.astype(np.int32)), RAMP),
    "8 bits in 32": (Image.fromarray(RAMP).convert("I"), RAMP),
    "float TIFF": (file_bytes(Image.fromarray(RAMP.astype(np.float32) / 255), "TIFF"), RAMP),
    "floats to 255": (Image.fromarray(RAMP).convert("F"), RAMP),
    "floats that overshoot": (np.where(MARK, -0.05, 1.05), ON_WHITE),
    "floats of another range": (RAMP * 8.0 - 1000, RAMP),
    "NaN": (np.where(MARK, 0, np.nan), ON_WHITE),
    "16-bit RGB array": (np.dstack([DEEP] * 3), RAMP),
    "booleans": (~MARK, ON_WHITE),
}


@pytest.mark.parametrize("name", SHOWN_AS)
def test_transparency_and_depth_give_what_a_viewer_shows_on_white(name):
    source, shown = SHOWN_AS[name]
    forms = [source, opened(source) if isinstance(source, bytes) else as_file(source)]
    assert [digest(form) for form in forms] == [digest(Image.fromarray(shown).convert("RGB"))] * 2


def test_an_ordinary_photo_keeps_the_digest_that_saved_caches_hold():
    assert digest(file_bytes(PHOTO)).hex().startswith("b328426cd626f49aa672bd59696215e4")


def exif(orientation=6):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def exif_entries(*entries):
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4)


def entry(tag, kind, count, value):
    return struct.pack("<HHII", tag, kind, count, value)


BAD_CHUNKS = {
    "EXIF": chunk(b"eXIf", JUNK),
    "EXIF as text": chunk(b"tEXt", b"Raw profile type exif\0\n\n\nzz"),
    "EXIF as international text": chunk(b"iTXt", b"exif\0\0\0\0\0" + JUNK),
    "profile": chunk(b"iCCP", b"name\0\x07" + JUNK),
    "huge XMP": chunk(b"zTXt", b"XML:com.adobe.xmp\0\0" + zlib.compress(bytes(2 << 20))),
    "text that names a setting": chunk(b"tEXt", b"transparency\0yes"),
    "checksum": chunk(b"tEXt", b"Title\0a")[:-4] + bytes(4),
    "resolution": chunk(b"pHYs", b"\0"),
    "key": chunk(b"tRNS", b"\0"),
}


@pytest.mark.parametrize("name", BAD_CHUNKS)
def test_no_fault_in_a_pngs_metadata_is_fatal(name):
    data = file_bytes(PHOTO)
    for place in (33, -12):  # before the pixels, and after them
        assert digest(data[:place] + BAD_CHUNKS[name] + data[place:]) == digest(PHOTO)


@pytest.mark.filterwarnings("ignore")  # Pillow's, on damaged metadata
@pytest.mark.parametrize(
    ("marker", "content"),
    [
        (0xE1, b"Exif\0\0" + JUNK),
        (0xE1, exif_entries(entry(0x011A, 1, 1, 7), entry(0x0128, 3, 1, 2))),
        (0xE1, exif_entries(entry(0x0112, 2, 2, 65))),
        (0xE2, b"ICC_PROFILE\0"),
        (0xE2, b"MPF\0" + JUNK),
        (0xE0, b"JFIF\0"),
        (0xED, b"Photoshop 3.0\08BIM\0\0"),
        (0xEE, b"Adobe"),
    ],
    ids=range(8),
)
def test_no_fault_in_a_jpegs_metadata_is_fatal(marker, content):
    data = file_bytes(PHOTO, "JPEG")
    segment = struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content
    assert digest(data[:2] + segment + data[2:]) == digest(opened(data))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["PNG", "WEBP", "AVIF"])
def test_junk_for_exif_counts_as_none(form):
    data, expected = file_bytes(PHOTO, form, exif=exif_entries(entry(0x0131, 2, 2, 65))), file_bytes(PHOTO, form)
    assert data.count(b"II*\0") + data.count(b"MM\0*") == 1
    data = data.replace(b"II*\0", b"junk").replace(b"MM\0*", b"junk")
    assert digest(data) == digest(expected)


def test_a_callers_image_with_junk_for_exif_is_read_and_left_alone():
    image = opened(file_bytes(PHOTO, exif=JUNK))
    assert digest(image) == digest(as_file(image)) == digest(PHOTO)
    assert image.info["exif"].endswith(JUNK)


def test_a_webp_that_is_cut_off_in_its_metadata_is_read():
    assert digest(file_bytes(PHOTO, "WEBP", lossless=True, xmp=JUNK)[:-9]) == digest(PHOTO)


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_a_tiff_whose_description_lies_outside_the_file_is_read(compression):
    data = file_bytes(PHOTO, "TIFF", description=JUNK.decode(), compression=compression)
    place = data.index(struct.pack("<HHI", 270, 2, len(JUNK) + 1)) + 8
    assert digest(data[:place] + b"\xff\xff\xff\x7f" + data[place + 4 :]) == digest(PHOTO)


@pytest.mark.filterwarnings("ignore")
def test_a_sound_orientation_holds_beside_a_fault():
    turned, with_exif = digest(PHOTO.transpose(Image.Transpose.ROTATE_270)), file_bytes(PHOTO, exif=exif())
    assert digest(with_exif[:33] + BAD_CHUNKS["profile"] + with_exif[33:]) == turned
    assert digest(file_bytes(PHOTO, "WEBP", lossless=True, exif=JUNK, xmp=XMP)) == turned
    assert digest(file_bytes(PHOTO, "TIFF", tiffinfo={700: XMP})) == turned
    unwritable = exif_entries(entry(0x0112, 3, 1, 6), entry(0x011A, 2, 2, 65), entry(0x8769, 4, 1, 1 << 30))
    assert digest(file_bytes(PHOTO, exif=unwritable)) == turned


def test_decoding_stops_part_way_when_it_is_cancelled(monkeypatch):
    budget, reads = Budget(), []
    data = file_bytes(Image.new("RGB", (1000, 1000), "red"))
    pending = PhotoReader(settings_of(), allow_paths=False).open(data, None, budget)
    read = type(opened(data)).load_read

    def read_and_cancel(image, size):
        reads.append(read(image, size))
        budget.cancel()
        return reads[-1]

    monkeypatch.setattr(type(opened(data)), "load_read", read_and_cancel)
    with pytest.raises(Cancelled):
        pending.prepare()
    assert 0 < len(b"".join(reads)) < len(data) / 8


def test_the_cost_of_a_prompts_images_is_known_before_any_is_decoded(monkeypatch):
    encoder = make_encoder(images=settings_of())
    prompt = image_prompt(SLOT * 3, [png_header(8900, 8900)] * 3)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("an image was decoded"))
    with pytest.raises(OverBudget) as caught:
        encoder.encode(prompt, Budget(5))
    assert caught.value.seconds == pytest.approx(8, abs=1)
