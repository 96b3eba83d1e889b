"""Images on their way into a prompt: their pixels, their placeholders, and what is refused."""

import base64
import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile

from hybridlm.inputs import PreprocessedImage
from hybridlm.inputs.images.settings import PatchShape, read_settings
from tests.inputs.support import M, demo_tokenizer, ids_of, make_encoder, seeded, transformers_pixels
from tests.photos import SLOT, data_url, file_bytes, image_part, image_prompt, photo
from tests.vision_model import (
    IMAGE_PAD,
    IMAGE_TEXT,
    PREPROCESSOR,
    VIDEO_PAD,
    VISION_END,
    VISION_START,
    chat_template,
    released_preprocessor,
)

FOUR, SIX = photo(64, 64, 1), photo(64, 96, 2)
"""Named for their numbers of tokens."""
PNG = file_bytes(SIX)
PATCHES = np.zeros((24, 1536), np.float32)


def settings_of(processor=PREPROCESSOR, overrides=None):
    ids = {"token_id": IMAGE_PAD, "video_token_id": VIDEO_PAD}
    return read_settings(processor, overrides or {}, PatchShape(16, 2, 2), **ids, max_per_prompt=3)


@pytest.fixture(scope="module")
def encoder():
    return make_encoder(images=settings_of(), limit=400, find_boundary=True)


def prepared(encoder, source):
    (span,) = encoder.encode(image_prompt(SLOT, source)).images
    return span.image


def expanded(count):
    return [VISION_START, *[IMAGE_PAD] * count, VISION_END]


def chat(encoder, *parts, **options):
    return encoder.encode_chat(
        [{"role": "user", "content": list(parts)}], **{"chat_template": chat_template(), **options}
    )


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return file_bytes(photo(90, 200), "JPEG", exif=exif)


def png_header(height, width):
    """A PNG that claims this size, and has the pixels of a far smaller one."""
    chunk = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + PNG[33:]


FILES = {
    **{f"EXIF {orientation}": turned(orientation) for orientation in range(1, 9)},
    "progressive": file_bytes(photo(100, 150), "JPEG", progressive=True),
    "CMYK": file_bytes(photo(100, 150).convert("CMYK"), "JPEG"),
    "greyscale": file_bytes(photo(100, 150).convert("L"), "JPEG"),
    "one bit": file_bytes(photo(100, 150).convert("1")),
    "palette": file_bytes(photo(100, 150).quantize(), "GIF", transparency=3),
    "colour key": file_bytes(photo(100, 150).convert("L"), transparency=120),
    "opaque alpha": file_bytes(photo(70, 110).convert("RGBA")),
    "WebP": file_bytes(photo(70, 110), "WEBP"),
    "animated": file_bytes(photo(70, 70), "WEBP", save_all=True, append_images=[photo(70, 70, 1)]),
    "TIFF": file_bytes(Image.open(io.BytesIO(turned(6))), "TIFF", tiffinfo={0x0112: 6}),
    "BMP": file_bytes(photo(50, 70), "BMP"),
    "AVIF": file_bytes(photo(50, 70), "AVIF"),
    "very wide": file_bytes(photo(3, 600)),
    "very tall": file_bytes(photo(8000, 41)),
    "one pixel": file_bytes(photo(1, 1)),
    "large": file_bytes(photo(900, 1300), "JPEG"),
}


def assert_is_what_transformers_gives(image, settings, expected):
    values, grids = expected
    assert [[1, 2 * image.rows, 2 * image.columns]] == grids.tolist()
    frame = settings.levels[np.arange(3)[:, None], image.patches]
    np.testing.assert_allclose(np.tile(frame, 2).reshape(len(frame), -1), values, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("name", FILES)
def test_photos_as_people_have_them_give_what_transformers_gives(encoder, name):
    image = prepared(encoder, FILES[name])
    assert_is_what_transformers_gives(image, settings_of(), transformers_pixels([data_url(FILES[name])]))
    assert prepared(encoder, Image.open(io.BytesIO(FILES[name]))).digest == image.digest


@pytest.mark.parametrize(
    "change",
    [
        {"min_pixels": 50_000, "max_pixels": 60_000},
        {"resample": 2},
        {"do_normalize": False},
        {"do_rescale": False},
        {"rescale_factor": 0.01, "image_mean": 0.2, "image_std": 2},
        {"size": None, "image_mean": None, "image_std": None},
    ],
    ids=str,
)
def test_the_checkpoints_own_settings_apply_and_change_the_key(encoder, change):
    processor = {name: value for name, value in (PREPROCESSOR | change).items() if value is not None}
    settings, source = settings_of(processor), photo(100, 150)
    image = prepared(make_encoder(images=settings), source)
    assert_is_what_transformers_gives(image, settings, transformers_pixels([source], processor))
    assert image.digest != prepared(encoder, source).digest


@seeded
@given(st.integers(1, 9000), st.floats(1, 200), st.sampled_from([1, 4096, 65_536]), st.sampled_from([65_536, 1 << 24]))
def test_every_size_gets_the_grid_of_transformers_and_fits_the_largest_bucket(width, ratio, fewest, most):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    settings = settings_of(released_preprocessor(), {"min_pixels": fewest, "max_pixels": most})
    height = int(np.ceil(width / ratio))
    rows, columns = settings.grid(height, width)
    assert (32 * rows, 32 * columns) == smart_resize(height, width, 32, fewest, most)
    assert rows * columns <= settings.max_tokens


def test_every_form_of_an_image_has_one_key(encoder, tmp_path):
    (path := tmp_path / "photo.png").write_bytes(PNG)
    wrapped = "DATA:image/png;base64," + base64.encodebytes(PNG).decode()
    url_safe = "data:;base64," + base64.urlsafe_b64encode(PNG).decode().rstrip("=")
    sources = [SIX, [SIX], np.asarray(SIX), PNG, bytearray(PNG), data_url(PNG), wrapped, url_safe, path, str(path)]
    parts = [
        image_part(data_url(PNG)),
        image_part(PNG),
        {"type": "input_image", "image_url": data_url(PNG), "detail": "auto"},
        {"type": "image_pil", "image_pil": SIX},
        {"type": "image", "image": PNG},
        {"type": "image", "path": str(path)},
        {"image": SIX},
    ]
    images = [prepared(encoder, source) for source in sources] + [chat(encoder, part).images[0].image for part in parts]
    assert len({image.digest for image in images}) == 1
    assert parts[0] == image_part(data_url(PNG)), "the caller's messages were changed"


def test_the_key_covers_the_shape_and_every_pixel(encoder):
    speck = Image.new("RGB", (64, 96))
    speck.putpixel((63, 95), (0, 0, 1))
    sources = [Image.new("RGB", (64, 96)), Image.new("RGB", (96, 64)), speck]
    sources += [PreprocessedImage(PATCHES, grid) for grid in ((1, 4, 6), (1, 6, 4))]
    sources += [PreprocessedImage(PATCHES + np.eye(24, 1536, dtype=np.float32), (1, 4, 6))]
    assert len({prepared(encoder, source).digest for source in sources}) == len(sources)


def test_threads_may_share_one_unread_image_and_get_one_copy(encoder):
    source = Image.open(io.BytesIO(FILES["large"]))
    with ThreadPoolExecutor(4) as pool:
        images = list(pool.map(lambda _: prepared(encoder, source), range(8)))
    assert all(image is images[0] for image in images)
    assert images[0].digest == prepared(encoder, FILES["large"]).digest


@pytest.mark.parametrize("form", ["text", "router", "expanded", "patches", "chat"])
def test_markers_before_between_and_after_images(encoder, form):
    pieces = ["A kettle.", "\nred", "\nWhat is the color?"]
    marked = f"{pieces[0]}{M}{IMAGE_TEXT}{M}{pieces[1]}{M}{IMAGE_TEXT}{M}{pieces[2]}"
    runs = [ids_of(pieces[0]), expanded(4), ids_of(pieces[1]), expanded(6)]
    images = [FOUR, SIX]
    if form == "chat":
        result = chat(encoder, pieces[0] + M, {"image": FOUR}, M + pieces[1] + M, {"image": SIX}, M + pieces[2])
        runs[0] = ids_of("<|im_start|>user\n" + pieces[0])
        assert result.token_ids[result.boundary :] == ids_of("<|im_start|>assistant\n<think>\n")
    elif form == "text":
        result = encoder.encode({"prompt": marked, "multi_modal_data": {"image": images}})
    else:
        if form != "router":
            marked = marked.replace("<|image_pad|>", "{}").format("<|image_pad|>" * 4, "<|image_pad|>" * 6)
        if form == "patches":
            values, grids = transformers_pixels(images)
            images = PreprocessedImage.split(values.astype(ml_dtypes.bfloat16), grids)
        result = encoder.encode(image_prompt(ids_of(marked), images))
    ends = np.cumsum([len(run) for run in runs]).tolist()
    expected = [token for run in runs for token in run] + ids_of(pieces[2])
    assert result.token_ids[: len(expected)] == expected
    assert result.checkpoints == tuple(ends)
    assert [(span.start, span.end) for span in result.images] == [(ends[i] + 1, ends[i + 1] - 1) for i in (0, 2)]


def test_positions_count_the_tokens_as_given_and_images_may_be_expanded_or_not(encoder):
    result = encoder.encode(image_prompt([5, *expanded(4), *SLOT, 6], [FOUR, SIX], 2, 6, 8, 9, 11))
    assert result.token_ids == [5, *expanded(4), *expanded(6), 6]
    assert result.checkpoints == (2, 6, 8, 14, 16)
    touching = encoder.encode(image_prompt([IMAGE_PAD] * 2, [FOUR, SIX], 1))
    assert (touching.checkpoints, [span.start for span in touching.images]) == ((4,), [0, 4])


def one(source):
    return image_prompt(SLOT, [source])


REFUSED_UNDECODED = {
    "too few images": (image_prompt(SLOT * 2, [PNG]), "placeholders number 2, and its images 1"),
    "too many images": (image_prompt(SLOT, [PNG, PNG]), "placeholders number 1, and its images 2"),
    "no image": (IMAGE_TEXT, "placeholders number 1, and its images 0"),
    "no placeholder": ({"prompt": "a", "multi_modal_data": {"image": PNG}}, "placeholders number 0"),
    "over the limit": (image_prompt(SLOT * 4, [PNG] * 4), "4 images, but limit_mm_per_prompt allows 3"),
    "wrong run": (image_prompt(expanded(5), [PNG]), "Image 0 has 6 tokens, but its run of placeholders has 5"),
    "joined runs": (image_prompt(expanded(12), [PNG, PNG]), "1 runs of image placeholders for 2 images"),
    "position inside": (image_prompt(SLOT + expanded(6), [PNG, PNG], 5), "inside the span of image 1"),
    "marker inside": (image_prompt([IMAGE_PAD, *ids_of(M), *[IMAGE_PAD] * 5], [PNG]), "inside the span of image 0"),
    "too long": (image_prompt(SLOT * 2, [FILES["large"]] * 2), "494 of them in images.*lower max_pixels"),
    "many pixels": (one(png_header(9000, 9000)), "9000 by 9000 pixels.*80,000,000"),
    "a bomb": (one(png_header(60_000, 60_000)), "limit of 80,000,000 pixels"),
    "no pixels": (one(Image.new("RGB", (0, 0))), "0 by 0 pixels"),
    "too thin": (one(png_header(2, 401)), "at most 200 times"),
    "a later image is junk": (image_prompt(SLOT * 2, [PNG, b"junk"]), "Image 1 is refused. It is corrupt"),
    "empty": (one(b""), "corrupt"),
    "PostScript": (one(file_bytes(SIX, "EPS")), "none of the formats JPEG"),
    "bad base64": (one("data:image/png;base64,@@@@"), "not valid base64"),
    "no payload": (one("data:image/png"), "not a valid data URL"),
    "URL": (one("https://example.invalid/a.png"), "never fetched"),
    "missing file": (one("no/such/photo.png"), "no file 'no/such/photo.png'"),
    "folder": (one("."), "no file"),
    "number": (one(5), "must be a PIL image"),
    "channels first": (one(np.zeros((3, 8, 8))), "up to 4 channels"),
    "complex array": (one(np.zeros((8, 8), complex)), "must hold numbers"),
    "not a dict": ({"prompt": "a", "multi_modal_data": [PNG]}, "multi_modal_data must be a dict"),
    "video": ({"prompt": "a", "multi_modal_data": {"video": b"x"}}, "'video' in multi_modal_data is not supported"),
    "video placeholder": ("<|video_pad|>", "video is not supported"),
    "video URL": (one("data:video/mp4;base64,AAAA"), "video is not supported"),
    "video patches": (one(PreprocessedImage(PATCHES, (2, 2, 6))), "video is not supported"),
    "odd grid": (one(PreprocessedImage(PATCHES, (1, 3, 8))), "multiples of 2"),
    "negative grid": (one(PreprocessedImage(PATCHES, (1, -4, -6))), "three integers"),
    "float grid": (one(PreprocessedImage(PATCHES, np.array([1.0, 4, 6]))), "three integers"),
    "no grid": (one(PreprocessedImage(PATCHES, None)), "three integers"),
    "large grid": (one(PreprocessedImage(PATCHES, (1, 34, 32))), "272 tokens, above the 256"),
    "few patches": (one(PreprocessedImage(PATCHES, (1, 4, 8))), r"needs \(32, 1536\)"),
    "integer patches": (one(PreprocessedImage(PATCHES.astype(np.uint8), (1, 4, 6))), "array of floats"),
    "NaN": (one(PreprocessedImage(PATCHES * np.nan, (1, 4, 6))), "not all finite"),
    "overflow": (one(PreprocessedImage(np.full((24, 1536), 1e300), (1, 4, 6))), "not all finite"),
}


@pytest.mark.parametrize("name", REFUSED_UNDECODED)
def test_bad_input_is_named_before_any_pixel_is_decoded(encoder, monkeypatch, name):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("an image was decoded"))
    prompt, message = REFUSED_UNDECODED[name]
    with pytest.raises(ValueError, match=message):
        encoder.encode(prompt)


def test_a_file_over_the_limit_is_refused_in_every_form(encoder, monkeypatch, tmp_path):
    monkeypatch.setattr("hybridlm.inputs.images.files.MAX_FILE_BYTES", len(PNG) - 1)
    (path := tmp_path / "photo.png").write_bytes(PNG)
    for source in (PNG, data_url(PNG), path):
        with pytest.raises(ValueError, match="larger than the limit"):
            prepared(encoder, source)


@pytest.mark.filterwarnings("ignore")  # Pillow's, on damaged metadata
@pytest.mark.parametrize("name", ["EXIF 6", "opaque alpha", "palette", "WebP", "TIFF", "BMP", "AVIF"])
def test_a_damaged_file_is_refused_or_read_and_nothing_else(encoder, name):
    data, rng = FILES[name], np.random.default_rng(0)
    with pytest.raises(ValueError, match="corrupt"):
        prepared(encoder, data[: len(data) // 2])
    for place in rng.integers(0, 160, 40):
        try:
            assert prepared(encoder, data[:place] + rng.bytes(1) + data[place + 1 :]).num_tokens > 0
        except ValueError as error:
            assert "Image 0 is refused" in str(error)


def test_a_server_opens_no_path_and_does_not_tell_whether_it_exists(tmp_path):
    encoder = make_encoder(images=settings_of(), allow_image_paths=False)
    (path := tmp_path / "photo.png").write_bytes(PNG)
    for source in (path, str(path), str(tmp_path / "missing.png")):
        with pytest.raises(ValueError, match="this server opens none"):
            prepared(encoder, source)
        with pytest.raises(ValueError, match="this server opens none"):
            chat(encoder, image_part(source))
    with pytest.raises(ValueError, match="never fetched"):
        chat(encoder, image_part(path.as_uri()))
    assert prepared(encoder, PNG).digest == chat(encoder, image_part(data_url(PNG))).images[0].image.digest


@pytest.mark.parametrize(
    ("part", "template", "message"),
    [
        ({"type": "video_url", "video_url": {"url": "data:,"}}, None, "video content, which is not supported"),
        ({"type": "image_url", "image_url": {}}, None, "has no image"),
        ({"type": "text", "text": "a", "image": PNG}, None, "a part of its own"),
        ({"type": "image_embeds", "image_embeds": []}, None, "'image_embeds', which is not supported"),
        ({"image": PNG}, "{{ messages[0].content }}", "reads only strings"),
        ({"image": PNG}, "a{% for part in messages[0].content %}{{ part.text }}{% endfor %}", "placeholders number 0"),
        ({"image": PNG}, demo_tokenizer().chat_template, "reads text only"),
    ],
    ids=range(7),
)
def test_a_bad_chat_part_is_named(encoder, part, template, message):
    with pytest.raises(ValueError, match=message):
        chat(encoder, part, chat_template=template or chat_template())


@pytest.mark.parametrize(
    ("change", "overrides", "message"),
    [
        ({"patch_size": 14}, {}, "patch_size in preprocessor_config.json is 14, but the model needs 16"),
        ({"do_resize": False}, {}, "do_resize"),
        ({"image_std": [1, 0, 1]}, {}, "image_std"),
        ({}, {"max_pixels": 100}, "min_pixels=4096 is above max_pixels=100"),
        ({}, {"max_pixels": "many"}, "max_pixels in mm_processor_kwargs"),
        ({}, {"size": {"max_pixels": 9999}}, "size key max_pixels is not supported"),
        ({}, {"fps": 2}, "fps is not supported"),
    ],
)
def test_bad_settings_are_named(change, overrides, message):
    with pytest.raises(ValueError, match=message):
        settings_of(PREPROCESSOR | change, overrides)


def test_patches_that_do_not_add_up_cannot_be_split():
    with pytest.raises(ValueError, match="has 24 patches, but image_grid_thw needs 20"):
        PreprocessedImage.split(PATCHES, [[1, 2, 2], [1, 4, 4]])


def test_a_size_in_a_part_is_refused_and_not_ignored(encoder):
    with pytest.raises(ValueError, match="max_pixels in an image part"):
        chat(encoder, {"type": "image", "image": PNG, "max_pixels": 4096})


def test_an_image_whose_file_is_closed_says_so(encoder, tmp_path):
    SIX.save(tmp_path / "six.png")
    with Image.open(tmp_path / "six.png") as image:
        pass
    with pytest.raises(ValueError, match="closed"):
        prepared(encoder, image)
