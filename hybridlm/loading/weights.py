"""Fills a model that has only shapes, from its files or with random values."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tqdm.auto import tqdm

from hybridlm.layers.dense import LayerNorm, RMSNorm
from hybridlm.layers.mamba2 import GroupNorm
from hybridlm.layers.vision import VisionTower
from hybridlm.layers.weight import Parameter
from hybridlm.loading.converted import ConvertedWeights
from hybridlm.loading.model_files import DRAFT_PREFIX, TOWER_PREFIX, ModelFiles
from hybridlm.loading.safetensors_files import SafetensorsFiles
from hybridlm.loading.storage import NoDraftLayerError, Reading
from hybridlm.models.decoder import Decoder
from hybridlm.models.draft_layer import DraftLayer
from hybridlm.parallel.group import DeviceGroup, bytes_per_device


def size_in_bytes(arrays: Any) -> int:
    """Of any tree of arrays or shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def parameters(model: nnx.Module) -> dict[str, Parameter]:
    return {".".join(map(str, path)): node for path, node in nnx.iter_graph(model) if isinstance(node, Parameter)}


def num_parameters(model: nnx.Module | None) -> int:
    """Of the plain form, so a narrow format changes nothing."""
    return 0 if model is None else sum(math.prod(param.whole_shape) for param in parameters(model).values())


def weight_bytes_per_device(model: nnx.Module, devices: int) -> int:
    return sum(bytes_per_device(param.get_value(), param.splits, devices) for param in parameters(model).values())


def tensor_shapes(name: str, param: Parameter) -> dict[str, tuple[int, ...]]:
    """The names and shapes by which files, fingerprints and random weights know a parameter: its own, or its parts'."""
    if not param.joins:
        return {name: param.whole_shape}
    *owners, _, leaf = name.split(".")
    *stack, outputs, inputs = param.whole_shape
    return {".".join((*owners, part, leaf)): (*stack, outputs // len(param.joins), inputs) for part in param.joins}


def whole_tensors(model: nnx.Module) -> Iterator[tuple[str, np.ndarray]]:
    """Read back from the devices one parameter at a time, in the order of their names."""
    for name, param in sorted(parameters(model).items()):
        parts = np.split(param.whole(), len(param.joins), axis=-2) if param.joins else [param.whole()]
        yield from zip(tensor_shapes(name, param), parts, strict=True)


def read_weights(
    model: Decoder,
    tower: VisionTower | None,
    files: ModelFiles,
    load_format: str = "auto",
    joined: bool = False,
    draft: DraftLayer | None = None,
) -> Iterator[tuple[str, Parameter, np.ndarray]]:
    """Check every tensor's name and shape, then give each one's name, parameter and whole value, one at a time.

    A value has the dtype that it is stored in, or the parameter's if that is FP8. With `joined`, the tensors that share
    a parameter come as one, with its name and dtype. The draft layer's tensors come last.
    """
    converted = load_format == "orbax" or (load_format == "auto" and files.is_converted)
    reader = (ConvertedWeights if converted else SafetensorsFiles)(files, draft=draft is not None)

    def find(name: str, param: Parameter) -> _Found:
        return _Found(
            name, param, {part: reader.find(part, shape) for part, shape in tensor_shapes(name, param).items()}
        )

    found = [find(name, param) for name, param in parameters(model).items()]
    if tower is not None:
        try:
            found += [find(TOWER_PREFIX + name, param) for name, param in parameters(tower).items()]
        except ValueError as error:
            raise ValueError(f"{error} For text alone, pass limit_mm_per_prompt={{'image': 0}}.") from None
    if draft is not None:
        try:
            found += [find(DRAFT_PREFIX + name, param) for name, param in parameters(draft).items()]
        except ValueError as error:
            raise NoDraftLayerError(f"These weights lack a part of it, or hold another. {error}") from None
    if model.lm_head is None and isinstance(reader, SafetensorsFiles):
        reader.check_head_is_tied()
    # Largest first within a file: its passing copies then meet a device that is still empty.
    found.sort(key=lambda each: (each.name.startswith(DRAFT_PREFIX), each.files, -size_in_bytes(each.param)))
    return _read(found, joined)


class _Found(NamedTuple):
    name: str
    param: Parameter
    parts: dict[str, Reading]

    @property
    def files(self) -> list[str]:
        """In their order, what reaches into a second file comes after all that lies within the first."""
        return list(dict.fromkeys(part.file for part in self.parts.values()))


def _read(found: list[_Found], joined: bool) -> Iterator[tuple[str, Parameter, np.ndarray]]:
    total = sum(size_in_bytes(each.param) for each in found)
    with tqdm(total=total, desc="Loading weights", unit="B", unit_scale=True, leave=False, delay=1) as progress:
        for name, param, parts in found:
            if joined and param.joins:
                yield name, param, _read_joined(param, list(parts.values()))
            else:
                yield from ((part, param, reading.read(param.dtype)) for part, reading in parts.items())
            progress.update(size_in_bytes(param))


def _read_joined(param: Parameter, parts: list[Reading]) -> np.ndarray:
    whole = np.empty(param.whole_shape, param.dtype)
    for rows, part in zip(np.split(whole, len(parts), axis=-2), parts, strict=True):
        rows[...] = part.read(param.dtype)
    return whole


def load_weights(
    model: Decoder,
    tower: VisionTower | None,
    files: ModelFiles,
    load_format: str,
    group: DeviceGroup,
    draft: DraftLayer | None = None,
) -> None:
    for _, param, whole in read_weights(model, tower, files, load_format, True, draft):
        param.fill(whole, group)


def randomize_weights(model: nnx.Module, seed: int, group: DeviceGroup) -> None:
    """Matrices of unit gain and slow decays, so that the output depends on tokens far back, as a trained model's."""
    key = jax.random.key(seed % 2**32)
    norm_centres = {
        id(module.weight): 1 - module.offset if isinstance(module, RMSNorm) else 1
        for _, module in nnx.iter_modules(model)
        if isinstance(module, RMSNorm | LayerNorm | GroupNorm)
    }
    index = 0
    for name, param in parameters(model).items():
        shapes = list(tensor_shapes(name, param).values())
        shape, parts = shapes[0], len(shapes)
        if id(param) in norm_centres:
            centre, radius = norm_centres[id(param)], 0.1
        elif name.endswith("A_log"):
            centre, radius = -3.5, 3.5
        elif name.endswith("dt_bias"):
            centre, radius = -1.0, 0.1
        else:
            inputs = shape[2:] if len(shape) == 3 else shape[1:]  # three axes: a stack of matrices
            centre, radius = 0.0, (3 / math.prod(inputs or shape)) ** 0.5
        param.fill(_uniform(key, index, centre - radius, centre + radius, shape, param.dtype, parts), group)
        index += parts


@partial(jax.jit, static_argnums=(4, 5, 6))
def _uniform(
    key: jax.Array, first: int, low: float, high: float, shape: tuple[int, ...], dtype: Any, parts: int
) -> jax.Array:
    """The tensors numbered from `first`, each of `shape`, joined along their outputs."""
    keys = (jax.random.fold_in(key, first + part) for part in range(parts))
    tensors = [jax.random.uniform(own, shape, jnp.float32, low, high).astype(dtype) for own in keys]
    return jnp.concatenate(tensors, axis=-2) if parts > 1 else tensors[0]
