"""Fills a model that has only shapes, from safetensors files or with random values."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from safetensors import SafetensorError, safe_open
from tqdm.auto import tqdm

from hybridlm.layers.dense import LayerNorm, RMSNorm
from hybridlm.layers.vision import VisionTower
from hybridlm.models.checkpoint import Checkpoint
from hybridlm.models.decoder import Decoder


class _Stored(NamedTuple):
    shard: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


def size_in_bytes(arrays: Any) -> int:
    """Of any tree of arrays or shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def load_weights(model: Decoder, checkpoint: Checkpoint, tower: VisionTower | None = None) -> None:
    """Check every tensor's name and shape, then move them to the device one at a time."""
    stored = {tensor.name: tensor for shard in checkpoint.shards() for tensor in _list_tensors(shard)}
    work = [(_find(stored, checkpoint.tensor_names(path), param.shape), param) for path, param in parameters(model)]
    if tower is not None:
        try:
            work += [(_find(stored, checkpoint.tower_tensor_names(path), p.shape), p) for path, p in parameters(tower)]
        except ValueError as error:
            raise ValueError(f"{error} For text alone, pass limit_mm_per_prompt={{'image': 0}}.") from None
    if model.lm_head is None:
        _check_head_is_tied(stored, checkpoint)
    # Largest first within a shard: its passing copies then meet a device that is still empty.
    work.sort(key=lambda item: (item[0].shard, -item[1].size))
    total = size_in_bytes([model, tower])
    with tqdm(total=total, desc="Loading weights", unit="B", unit_scale=True, leave=False, delay=1) as progress:
        for tensor, param in work:
            param.set_value(jax.device_put(_read(tensor).astype(param.dtype, copy=False)).block_until_ready())
            progress.update(size_in_bytes(param))


def randomize_weights(model: Decoder | VisionTower, seed: int) -> None:
    """Matrices of unit gain and slow decays, so that the output depends on tokens far back, as a trained model's."""
    key = jax.random.key(seed % 2**32)
    norm_centres = {
        id(module.weight): 1 - module.offset if isinstance(module, RMSNorm) else 1
        for _, module in nnx.iter_modules(model)
        if isinstance(module, RMSNorm | LayerNorm)
    }
    for index, (path, param) in enumerate(parameters(model)):
        if id(param) in norm_centres:
            centre, radius = norm_centres[id(param)], 0.1
        elif path[-1] == "A_log":
            centre, radius = -3.5, 3.5
        elif path[-1] == "dt_bias":
            centre, radius = -1.0, 0.1
        else:
            centre, radius = 0.0, (3 / math.prod(param.shape[1:] or param.shape)) ** 0.5
        param.set_value(_uniform(key, index, centre - radius, centre + radius, param.shape, param.dtype))


@partial(jax.jit, static_argnums=(4, 5))
def _uniform(key: jax.Array, index: int, low: float, high: float, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return jax.random.uniform(jax.random.fold_in(key, index), shape, jnp.float32, low, high).astype(dtype)


def parameters(model: nnx.Module) -> list[tuple[tuple[Any, ...], nnx.Param[Any]]]:
    return [(path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Param)]


@contextmanager
def _open(shard: Path) -> Iterator[Any]:
    try:
        with safe_open(shard, framework="numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ValueError(f"Cannot read the weight file {shard}: {error}. Download it again.") from error


def _read(tensor: _Stored) -> np.ndarray:
    with _open(tensor.shard) as file:  # opened anew, or the file's mapped pages would stay resident
        return file.get_tensor(tensor.name)


def _check_head_is_tied(stored: dict[str, _Stored], checkpoint: Checkpoint) -> None:
    """Fine-tuning tools can save a head of its own and leave the config as it was."""
    shape = checkpoint.config.vocab_size, checkpoint.config.hidden_size
    embeddings = _find(stored, checkpoint.tensor_names(("embed_tokens", "weight")), shape)
    for name in stored.keys() & checkpoint.tensor_names(("lm_head", "weight")):
        if not np.array_equal(_read(stored[name]), _read(embeddings)):
            raise ValueError(
                f"config.json ties the embeddings, but {name} differs from {embeddings.name}. "
                "Set tie_word_embeddings to false there."
            )


def _list_tensors(shard: Path) -> list[_Stored]:
    with _open(shard) as file:
        slices = {name: file.get_slice(name) for name in file.offset_keys()}
        return [_Stored(shard, name, tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()]


def _find(stored: dict[str, _Stored], names: list[str], shape: tuple[int, ...]) -> _Stored:
    tensor = next((stored[name] for name in names if name in stored), None)
    advice = "Check that config.json and the weights belong to the same model, or download it again."
    if tensor is None:
        raise ValueError(f"The tensor {' or '.join(names)} is missing from the checkpoint. {advice}")
    if tensor.shape != shape:
        raise ValueError(f"The tensor {tensor.name} has shape {tensor.shape}, but config.json needs {shape}. {advice}")
    if tensor.dtype not in ("BF16", "F16", "F32"):
        raise ValueError(f"The tensor {tensor.name} is stored as {tensor.dtype}. Use the model's bfloat16 release.")
    return tensor
