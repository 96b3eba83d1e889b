"""Pairs a prompt's placeholder tokens with its images, and gives each image as many as it has tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from hybridlm.inputs.budget import Budget
from hybridlm.inputs.images.photos import PhotoReader
from hybridlm.inputs.images.prepared import ImageSpan, PendingImage, PreprocessedImage, open_preprocessed
from hybridlm.inputs.images.settings import ImageSettings, NoImages


class _Place(NamedTuple):
    """An image's placeholders in the prompt as given: one, or all of them."""

    start: int
    end: int
    num_tokens: int


class Expansion(NamedTuple):
    token_ids: list[int]
    images: tuple[ImageSpan, ...] = ()
    places: tuple[_Place, ...] = ()

    def shift(self, count: int) -> int:
        """From a count of leading tokens as given to the count that they became."""
        return count + _growth([place for place in self.places if place.end <= count])


class ImageExpander:
    def __init__(self, settings: ImageSettings | NoImages, max_prompt_tokens: int, *, allow_paths: bool) -> None:
        self._settings = settings
        self._max_tokens = max_prompt_tokens
        self._photos = PhotoReader(settings, allow_paths=allow_paths) if isinstance(settings, ImageSettings) else None

    def check_count(self, count: int) -> None:
        if isinstance(self._settings, NoImages):
            if count:
                raise ValueError(f"Images are not supported: {self._settings.reason}.")
        elif count > self._settings.max_per_prompt:
            raise ValueError(
                f"The prompt has {count} images, but limit_mm_per_prompt allows {self._settings.max_per_prompt}."
            )

    def expand(
        self, token_ids: list[int], checkpoints: list[int], sources: list[object], salt: str | None, budget: Budget
    ) -> Expansion:
        """All that can be checked without the pixels is checked before any image is decoded."""
        self.check_count(len(sources))
        settings, photos = self._settings, self._photos
        if isinstance(settings, NoImages) or photos is None:
            return Expansion(token_ids)
        if settings.video_token_id in token_ids:
            raise ValueError("The prompt has a video placeholder, and video is not supported.")
        if not sources and settings.token_id not in token_ids:
            return Expansion(token_ids)
        placeholders = [index for index, token_id in enumerate(token_ids) if token_id == settings.token_id]
        if not 0 < len(sources) <= len(placeholders):
            raise _mismatch(len(placeholders), len(sources))

        pending: list[PendingImage] = []
        for index, source in enumerate(sources):
            with _naming_image(index):
                if isinstance(source, PreprocessedImage):
                    pending.append(open_preprocessed(source, settings))
                else:
                    pending.append(photos.open(source, salt, budget))
        places = _find_places(placeholders, [image.num_tokens for image in pending])
        self._check_places(places, len(token_ids), checkpoints)
        budget.spend(sum(image.seconds for image in pending))

        expanded: list[int] = []
        spans = []
        copied = 0
        for index, (image, place) in enumerate(zip(pending, places, strict=True)):
            budget.spend()
            expanded += token_ids[copied : place.start]
            with _naming_image(index):
                spans.append(ImageSpan(len(expanded), image.prepare()))
                if spans[-1].image.num_tokens != place.num_tokens:
                    raise ValueError("It is corrupt: its pixels do not have the size that its header gives.")
            expanded += [settings.token_id] * place.num_tokens
            copied = place.end
        return Expansion(expanded + token_ids[copied:], tuple(spans), tuple(places))

    def _check_places(self, places: list[_Place], given_length: int, checkpoints: list[int]) -> None:
        for index, place in enumerate(places):
            if any(place.start < checkpoint < place.end for checkpoint in checkpoints):
                raise ValueError(f"A checkpoint lies inside the span of image {index}. Move it before or after it.")
        if (length := given_length + _growth(places)) > self._max_tokens:
            raise ValueError(
                f"The prompt has {length} tokens, {sum(place.num_tokens for place in places)} of them in images, but "
                f"max_model_len leaves room for {self._max_tokens}. Use smaller images, lower max_pixels in "
                "mm_processor_kwargs, or raise max_model_len if the model allows more."
            )


def _find_places(placeholders: list[int], sizes: list[int]) -> list[_Place]:
    """`placeholders` are indices in the prompt, at least one for each image."""
    if len(placeholders) == len(sizes):
        return [_Place(start, start + 1, size) for start, size in zip(placeholders, sizes, strict=True)]
    runs: list[list[int]] = []
    for index in placeholders:
        if runs and runs[-1][1] == index:
            runs[-1][1] += 1
        else:
            runs.append([index, index + 1])
    if len(runs) > len(sizes):
        raise _mismatch(len(runs), len(sizes))
    if len(runs) < len(sizes):
        raise ValueError(
            f"The prompt has {len(runs)} runs of image placeholders for {len(sizes)} images. Expanded placeholders "
            "need a token such as <|vision_end|> between one image and the next."
        )
    for index, ((start, end), size) in enumerate(zip(runs, sizes, strict=True)):
        if end - start not in (1, size):
            raise ValueError(
                f"Image {index} has {size} tokens, but its run of placeholders has {end - start}. Give 1 or {size}."
            )
    return [_Place(start, end, size) for (start, end), size in zip(runs, sizes, strict=True)]


def _growth(places: list[_Place]) -> int:
    return sum(place.num_tokens - (place.end - place.start) for place in places)


def _mismatch(placeholders: int, images: int) -> ValueError:
    return ValueError(
        f"The prompt's image placeholders number {placeholders}, and its images {images}. "
        "Each image needs one <|vision_start|><|image_pad|><|vision_end|>, which a chat's template writes for it."
    )


@contextmanager
def _naming_image(index: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Image {index} is refused. {error}") from None
