"""An image as patches: the form that the engine keeps, and the form in which a router may send one."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from hybridlm.inputs.images.settings import ImageSettings
from hybridlm.inputs.validation import describe

_FLOATS = ("bfloat16", "float16", "float32", "float64")
_MAX_GRID_SIDE = 1 << 20


@dataclass(frozen=True, eq=False)
class PreparedImage:
    """`rows` by `columns` tokens, in reading order. The patches that merge into one token lie next to one another."""

    rows: int
    columns: int
    patches: np.ndarray
    """uint8 [patches, channels, pixels] for the device to normalize, which is an eighth of the memory, or else float32
    [patches, channels * frames * pixels], normalized already."""
    digest: bytes
    """Covers all that the vision tower's output depends on, besides its weights. Saved caches rely on it."""

    @classmethod
    def of(cls, rows: int, columns: int, patches: np.ndarray, normalization: bytes = b"") -> Self:
        digest = hashlib.sha256(f"{rows} {columns} {patches.dtype.name} {len(normalization)} ".encode() + normalization)
        digest.update(patches.data)
        return cls(rows, columns, patches, digest.digest())

    @property
    def num_tokens(self) -> int:
        return self.rows * self.columns


class PendingImage(NamedTuple):
    """An image whose header has been checked. The costly work waits until the whole prompt is known to fit."""

    num_tokens: int
    prepare: Callable[[], PreparedImage]
    seconds: float = 0.0
    """A rough estimate of the processor time that `prepare` takes."""


class ImageSpan(NamedTuple):
    """Where an image's tokens lie in a prompt."""

    start: int
    image: PreparedImage

    @property
    def end(self) -> int:
        return self.start + self.image.num_tokens


@dataclass(frozen=True, eq=False)
class PreprocessedImage:
    """One image as transformers' processor returns it."""

    pixel_values: np.ndarray
    """[t * h * w, channels * frames * pixels of a patch]"""
    grid_thw: Any
    """Three integers, which count patches. t is 1."""

    @classmethod
    def split(cls, pixel_values: np.ndarray, image_grid_thw: Any) -> list[Self]:
        """From the processor's output for several images, whose patches follow one another."""
        grids = [_read_grid(grid) for grid in _as_list(image_grid_thw, "image_grid_thw must be [images, 3]")]
        ends = np.cumsum([0, *(height * width for _, height, width in grids)]).tolist()
        _check_array(pixel_values)
        if len(pixel_values) != ends[-1]:
            raise ValueError(f"pixel_values has {len(pixel_values)} patches, but image_grid_thw needs {ends[-1]}.")
        return [cls(pixel_values[ends[index] : ends[index + 1]], grid) for index, grid in enumerate(grids)]


def open_preprocessed(image: PreprocessedImage, settings: ImageSettings) -> PendingImage:
    _, height, width = grid = _read_grid(image.grid_thw)
    merge, shape = settings.patch.merge, (height * width, settings.patch.values)
    if height % merge or width % merge:
        raise ValueError(f"Its grid_thw is {grid}, but height and width must be multiples of {merge}.")
    rows, columns = height // merge, width // merge
    if rows * columns > settings.max_tokens:
        raise ValueError(
            f"It has {rows * columns} tokens, above the {settings.max_tokens} that max_pixels={settings.max_pixels} "
            "allows. Preprocess it with that setting."
        )
    _check_array(image.pixel_values)
    if image.pixel_values.shape != shape:
        raise ValueError(f"Its pixel_values have shape {image.pixel_values.shape}, but grid_thw {grid} needs {shape}.")
    return PendingImage(rows * columns, partial(_prepare, rows, columns, image.pixel_values))


def _prepare(rows: int, columns: int, pixel_values: np.ndarray) -> PreparedImage:
    with np.errstate(over="ignore"):
        patches = pixel_values.astype(np.float32, order="C")  # a copy, so that the digest stays true
    if not np.isfinite(patches).all():
        raise ValueError("Its pixel_values are not all finite in float32.")
    return PreparedImage.of(rows, columns, patches)


def _read_grid(value: Any) -> list[int]:
    rule = f"grid_thw must be three integers from 1 to {_MAX_GRID_SIDE}"
    grid = _as_list(value, rule)
    is_integer = all(isinstance(size, int | np.integer) and not isinstance(size, bool) for size in grid)
    if len(grid) != 3 or not is_integer or not all(1 <= size <= _MAX_GRID_SIDE for size in grid):
        raise ValueError(f"{rule}.")
    if grid[0] != 1:
        raise ValueError(f"grid_thw has {grid[0]} frames, and video is not supported.")
    return [int(size) for size in grid]


def _as_list(value: Any, rule: str) -> list[Any]:
    if not (isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim)):
        raise ValueError(f"{rule}, not {describe(value)}.")
    return list(value)


def _check_array(value: object) -> None:
    if not isinstance(value, np.ndarray) or value.ndim != 2 or value.dtype.name not in _FLOATS:
        raise ValueError("pixel_values must be a two-dimensional NumPy array of floats.")
