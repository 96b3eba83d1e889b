"""Fills a model that has only shapes, from its files or with random values."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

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
from hybridlm.loading.model_files import TOWER_PREFIX, ModelFiles
from hybridlm.loading.safetensors_files import SafetensorsFiles
from hybridlm.models.decoder import Decoder
from hybridlm.parallel.group import DeviceGroup, bytes_per_device


def size_in_bytes(arrays: Any) -> int:
    """Of any tree of arrays or shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def parameters(model: nnx.Module) -> dict[str, Parameter]:
    return {".".join(map(str, path)): node for path, node in nnx.iter_graph(model) if isinstance(node, Parameter)}


def weight_bytes_per_device(model: nnx.Module, devices: int) -> int:
    return sum(bytes_per_device(param.get_value(), param.splits, devices) for param in parameters(model).values())


def read_weights(
    model: Decoder, tower: VisionTower | None, files: ModelFiles, load_format: str = "auto"
) -> Iterator[tuple[str, Parameter, np.ndarray]]:
    """Check every tensor's name and shape, then give each parameter's name and whole value, one at a time.

    A value has the dtype that it is stored in, or the parameter's if that is FP8.
    """
    converted = load_format == "orbax" or (load_format == "auto" and files.is_converted)
    reader = ConvertedWeights(files) if converted else SafetensorsFiles(files)
    params = parameters(model)
    readings = {name: reader.find(name, param.whole_shape) for name, param in params.items()}
    if tower is not None:
        tower_params = {TOWER_PREFIX + name: param for name, param in parameters(tower).items()}
        try:
            readings |= {name: reader.find(name, param.whole_shape) for name, param in tower_params.items()}
        except ValueError as error:
            raise ValueError(f"{error} For text alone, pass limit_mm_per_prompt={{'image': 0}}.") from None
        params |= tower_params
    if model.lm_head is None and isinstance(reader, SafetensorsFiles):
        reader.check_head_is_tied()
    sizes = {name: size_in_bytes(param) for name, param in params.items()}
    total = sum(sizes.values())
    with tqdm(total=total, desc="Loading weights", unit="B", unit_scale=True, leave=False, delay=1) as progress:
        # Largest first within a file: its passing copies then meet a device that is still empty.
        for name in sorted(params, key=lambda name: (readings[name].file, -sizes[name])):
            yield name, params[name], readings[name].read(params[name].dtype)
            progress.update(sizes[name])


def load_weights(
    model: Decoder, tower: VisionTower | None, files: ModelFiles, load_format: str, group: DeviceGroup
) -> None:
    for _, param, whole in read_weights(model, tower, files, load_format):
        param.fill(whole, group)


def randomize_weights(model: nnx.Module, seed: int, group: DeviceGroup) -> None:
    """Matrices of unit gain and slow decays, so that the output depends on tokens far back, as a trained model's."""
    key = jax.random.key(seed % 2**32)
    norm_centres = {
        id(module.weight): 1 - module.offset if isinstance(module, RMSNorm) else 1
        for _, module in nnx.iter_modules(model)
        if isinstance(module, RMSNorm | LayerNorm | GroupNorm)
    }
    for index, (name, param) in enumerate(parameters(model).items()):
        shape = param.whole_shape
        if id(param) in norm_centres:
            centre, radius = norm_centres[id(param)], 0.1
        elif name.endswith("A_log"):
            centre, radius = -3.5, 3.5
        elif name.endswith("dt_bias"):
            centre, radius = -1.0, 0.1
        else:
            inputs = shape[2:] if len(shape) == 3 else shape[1:]  # three axes: a stack of matrices
            centre, radius = 0.0, (3 / math.prod(inputs or shape)) ** 0.5
        param.fill(_uniform(key, index, centre - radius, centre + radius, shape, param.dtype), group)


@partial(jax.jit, static_argnums=(4, 5))
def _uniform(key: jax.Array, index: int, low: float, high: float, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return jax.random.uniform(jax.random.fold_in(key, index), shape, jnp.float32, low, high).astype(dtype)
