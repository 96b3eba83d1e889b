"""How a model wants its images sized and normalized, and which tokens stand for them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hybridlm.inputs.validation import integer, number, unsupported

CHANNELS = 3
MAX_ASPECT_RATIO = 200
_BICUBIC = 3
_EDGES = ("shortest_edge", "longest_edge")
# What transformers' processor takes for a setting that the file leaves out.
_DEFAULT_PIXELS = (56 * 56, 28 * 28 * 1280)
_DEFAULT_MEAN = (0.48145466, 0.4578275, 0.40821073)
_DEFAULT_STD = (0.26862954, 0.26130258, 0.27577711)


class NoImages(NamedTuple):
    """In place of the settings, in an engine that has no vision tower loaded."""

    reason: str


NO_TOWER = NoImages("the model has no vision tower")


class PatchShape(NamedTuple):
    side: int
    frames: int
    """A still image is repeated this many times."""
    merge: int
    """A square of this many patches a side becomes one token."""

    @property
    def values(self) -> int:
        return CHANNELS * self.frames * self.side**2

    @property
    def per_token(self) -> int:
        return self.merge**2

    @property
    def token_side(self) -> int:
        return self.side * self.merge


@dataclass(frozen=True, eq=False)
class ImageSettings:
    token_id: int
    video_token_id: int
    max_per_prompt: int
    patch: PatchShape
    min_pixels: int
    max_pixels: int
    resample: int
    levels: np.ndarray
    """float32 [channels, 256]: the normalized value of each 8-bit one."""

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """The rows and columns of tokens that an image is resized to. The roundings are those of transformers."""
        side = self.patch.token_side
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            return max(1, math.floor(height / shrink / side)), max(1, math.floor(width / shrink / side))
        if rows * columns * side**2 < self.min_pixels:
            growth = math.sqrt(self.min_pixels / (height * width))
            return math.ceil(height * growth / side), math.ceil(width * growth / side)
        return rows, columns

    @property
    def max_tokens(self) -> int:
        """No grid is larger. A thin image can exceed max_pixels, as its short side is rounded up."""
        fewest, most = (pixels / self.patch.token_side**2 for pixels in (self.min_pixels, self.max_pixels))
        enlarged = (math.sqrt(fewest * MAX_ASPECT_RATIO) + 1) * (math.sqrt(fewest / MAX_ASPECT_RATIO) + 1)
        return int(max(most, math.sqrt(most * MAX_ASPECT_RATIO), enlarged))


def read_settings(
    processor: Mapping[str, Any],
    overrides: Mapping[str, Any],
    patch: PatchShape,
    token_id: int,
    video_token_id: int,
    max_per_prompt: int,
) -> ImageSettings:
    """`processor` is the model's preprocessor_config.json, and `overrides` the option mm_processor_kwargs."""
    expected = {"patch_size": patch.side, "temporal_patch_size": patch.frames, "merge_size": patch.merge}
    for name, value in (expected | {"do_resize": True}).items():
        if processor.get(name, value) != value:
            raise ValueError(f"{_in_file(name)} is {processor[name]!r}, but the model needs {value!r}.")
    for name in overrides:
        if name not in ("min_pixels", "max_pixels", "size"):
            raise unsupported("mm_processor_kwargs key", str(name), ("min_pixels", "max_pixels", "size"))
    bounds = _pixel_bounds(processor, _DEFAULT_PIXELS, "preprocessor_config.json")
    min_pixels, max_pixels = _pixel_bounds(overrides, bounds, "mm_processor_kwargs")
    for name in overrides.get("size") or ():
        if name not in _EDGES:
            raise unsupported("mm_processor_kwargs size key", str(name), _EDGES)
    if min_pixels > max_pixels:
        raise ValueError(f"min_pixels={min_pixels} is above max_pixels={max_pixels}. Set both in mm_processor_kwargs.")
    resample = integer(_in_file("resample"), processor.get("resample", _BICUBIC), 0, 5)
    return ImageSettings(
        token_id, video_token_id, max_per_prompt, patch, min_pixels, max_pixels, resample, _levels(processor)
    )


def _pixel_bounds(given: Mapping[str, Any], defaults: tuple[int, int], origin: str) -> tuple[int, int]:
    """Despite their names, the two edges of `size` are areas."""
    size = given.get("size") or {}
    if not isinstance(size, Mapping):
        raise ValueError(f"size in {origin} must map shortest_edge and longest_edge to numbers of pixels.")

    def bound(name: str, edge: str, default: int) -> int:
        value = next(value for value in (given.get(name), size.get(edge), default) if value is not None)
        return integer(f"{name} in {origin}", value, 1, 1 << 32)

    return bound("min_pixels", "shortest_edge", defaults[0]), bound("max_pixels", "longest_edge", defaults[1])


def _levels(processor: Mapping[str, Any]) -> np.ndarray:
    def per_channel(name: str, default: tuple[float, ...], above: float | None) -> np.ndarray:
        value = processor.get(name, default)
        values = value if isinstance(value, list | tuple) else [value] * CHANNELS
        if len(values) != CHANNELS:
            raise ValueError(f"{_in_file(name)} must have {CHANNELS} values, and has {len(values)}.")
        return np.array([[number(_in_file(name), item, above=above)] for item in values], np.float32)

    scale = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    levels = np.tile(np.arange(256) * number(_in_file("rescale_factor"), scale, above=0), (CHANNELS, 1))
    levels = levels.astype(np.float32)
    if not processor.get("do_normalize", True):
        return levels
    return (levels - per_channel("image_mean", _DEFAULT_MEAN, None)) / per_channel("image_std", _DEFAULT_STD, 0)


def _in_file(name: str) -> str:
    return f"{name} in preprocessor_config.json"
