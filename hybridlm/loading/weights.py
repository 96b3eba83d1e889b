"""Fills a model that has only shapes, from its files or with random values."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tqdm.auto import tqdm

from hybridlm.layers.dense import LayerNorm, RMSNorm
from hybridlm.layers.mamba2 import GroupNorm
from hybridlm.layers.narrow_weight import NarrowWeight
from hybridlm.layers.rounding import round_like
from hybridlm.layers.vision import VisionTower
from hybridlm.layers.weight import Parameter
from hybridlm.loading.converted import ConvertedWeights
from hybridlm.loading.model_files import DRAFT_PREFIX, TOWER_PREFIX, ModelFiles
from hybridlm.loading.narrow_format import NarrowFormat, common_format, copy_into, random_matrix
from hybridlm.loading.safetensors_files import SafetensorsFiles
from hybridlm.loading.storage import NoDraftLayerError, Reading
from hybridlm.models.decoder import Decoder
from hybridlm.models.draft_layer import DraftLayer
from hybridlm.parallel.group import DeviceGroup, bytes_per_device
from pallas_kernels.narrow_matmul import NarrowMatrix


def size_in_bytes(arrays: Any) -> int:
    """Of any tree of arrays or shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def parameters(model: nnx.Module) -> dict[str, Parameter]:
    return {".".join(map(str, path)): node for path, node in nnx.iter_graph(model) if isinstance(node, Parameter)}


def num_parameters(model: nnx.Module | None) -> int:
    """Of the plain form, so a narrow format changes nothing."""
    return 0 if model is None else sum(math.prod(param.whole_shape) for param in parameters(model).values())


def stored_share(*modules: nnx.Module | None) -> float:
    """The bytes that their weights take, over those that they would take wide."""
    params = [param for module in modules if module is not None for param in parameters(module).values()]
    return size_in_bytes(params) / sum(param.size * param.dtype.itemsize for param in params)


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


def all_parameters(model: Decoder, tower: VisionTower | None, draft: DraftLayer | None) -> dict[str, Parameter]:
    """Under the names that they have in converted weights."""
    modules = {"": model, TOWER_PREFIX: tower, DRAFT_PREFIX: draft}
    present = ((prefix, module) for prefix, module in modules.items() if module is not None)
    return {prefix + name: param for prefix, module in present for name, param in parameters(module).items()}


class Found(NamedTuple):
    name: str
    param: Parameter
    parts: dict[str, Reading]

    @property
    def files(self) -> list[str]:
        """In their order, what reaches into a second file comes after all that lies within the first."""
        return list(dict.fromkeys(part.file for part in self.parts.values()))

    @property
    def narrow_format(self) -> NarrowFormat | None:
        """The one in which the parts can be joined, if any."""
        parts = [part.narrow for part in self.parts.values()]
        if len({part.order_key for part in parts if part}) > 1:
            return None
        return common_format([part.format if part else None for part in parts])


def find_weights(
    model: Decoder, tower: VisionTower | None, files: ModelFiles, load_format: str, draft: DraftLayer | None
) -> list[Found]:
    """Checks every tensor's name, shape and dtype, and gives the parameters in the order to read them."""
    return _find(_reader(files, load_format, draft), all_parameters(model, tower, draft))


def read_weights(
    model: Decoder,
    tower: VisionTower | None,
    files: ModelFiles,
    load_format: str = "auto",
    joined: bool = False,
    draft: DraftLayer | None = None,
    *,
    keep_narrow: bool = False,
) -> Iterator[tuple[str, Parameter, Any]]:
    """Check every tensor's name and shape, then give each one's name, parameter and whole value, one at a time.

    A wide value has the dtype that it is stored in. A narrow one gets the parameter's, or with `keep_narrow` comes as a
    `NarrowMatrix`. With `joined`, the tensors that share a parameter come as one, with its name, and narrow only if it
    is. The draft layer's tensors come last.
    """
    reader = _reader(files, load_format, draft)
    found = _find(reader, all_parameters(model, tower, draft))
    if model.lm_head is None and isinstance(reader, SafetensorsFiles):
        reader.check_head_is_tied()
    return _read(found, joined, keep_narrow)


def _reader(files: ModelFiles, load_format: str, draft: DraftLayer | None) -> ConvertedWeights | SafetensorsFiles:
    converted = load_format == "orbax" or (load_format == "auto" and files.is_converted)
    return (ConvertedWeights if converted else SafetensorsFiles)(files, draft=draft is not None)


def _find(reader: ConvertedWeights | SafetensorsFiles, params: dict[str, Parameter]) -> list[Found]:
    found = []
    for name, param in params.items():
        try:
            parts = {part: reader.find(part, shape) for part, shape in tensor_shapes(name, param).items()}
        except ValueError as error:
            if name.startswith(TOWER_PREFIX):
                raise ValueError(f"{error} For text alone, pass limit_mm_per_prompt={{'image': 0}}.") from None
            if name.startswith(DRAFT_PREFIX):
                raise NoDraftLayerError(f"These weights lack a part of it, or hold another. {error}") from None
            raise
        found.append(Found(name, param, parts))
    # Largest first within a file: its passing copies then meet a device that is still empty.
    return sorted(found, key=lambda each: (each.name.startswith(DRAFT_PREFIX), each.files, -size_in_bytes(each.param)))


def _read(found: list[Found], joined: bool, keep_narrow: bool) -> Iterator[tuple[str, Parameter, Any]]:
    total = sum(size_in_bytes(each.param) for each in found)
    with tqdm(total=total, desc="Loading weights", unit="B", unit_scale=True, leave=False, delay=1) as progress:
        for each in found:
            name, param, parts = each
            if joined:
                yield name, param, _read_joined(each)
            else:
                for part, reading in parts.items():
                    narrow = reading.narrow if keep_narrow else None
                    yield part, param, narrow.read() if narrow else reading.read(param.dtype)
            progress.update(size_in_bytes(param))


def _read_joined(found: Found) -> np.ndarray | NarrowMatrix:
    param, parts = found.param, list(found.parts.values())
    if isinstance(weight := param.get_value(), NarrowWeight):
        if form := found.narrow_format:
            return _join_narrow([part.narrow.read for part in parts if part.narrow], form, param.whole_shape)
        # Each part is rounded from its stored dtype, as in converting. Joined first, it would be rounded twice.
        form, shapes = NarrowFormat.of(weight.values), tensor_shapes(found.name, param)
        rounded = [partial(_rounded, found.parts[name], form.describe(shape)) for name, shape in shapes.items()]
        return _join_narrow(rounded, form, param.whole_shape)
    if len(parts) == 1:
        return parts[0].read(param.dtype)
    whole = np.empty(param.whole_shape, param.dtype)
    for rows, part in zip(np.split(whole, len(parts), axis=-2), parts, strict=True):
        rows[...] = part.read(param.dtype)
    return whole


def _rounded(part: Reading, shapes: NarrowMatrix) -> NarrowMatrix:
    return round_like(shapes, part.read(np.float32))


def _join_narrow(
    parts: Sequence[Callable[[], NarrowMatrix]], form: NarrowFormat, shape: tuple[int, ...]
) -> NarrowMatrix:
    if len(parts) == 1:
        return parts[0]()
    whole, rows = form.allocate(shape), shape[-2] // len(parts)
    for index, read in enumerate(parts):
        copy_into(whole, slice(index * rows, (index + 1) * rows), read())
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


def randomize_weights(model: nnx.Module, seed: int, group: DeviceGroup, *, rounded: bool = False) -> None:
    """Matrices of unit gain and slow decays, so that the output depends on tokens far back, as a trained model's.

    A narrow matrix is drawn in its own format, or with `rounded`, is the wide model's rounded to that.
    """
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
        if isinstance(weight := param.get_value(), NarrowWeight) and not rounded:
            param.fill(random_matrix(weight.values, np.random.default_rng((seed, index))), group)
        else:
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
