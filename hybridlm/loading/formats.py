"""Gives each matrix of a model that has only shapes the format that it will have, so that the pools can be sized."""

import logging
from typing import cast

import jax

from hybridlm.layers.narrow_weight import narrow
from hybridlm.layers.vision import VisionTower
from hybridlm.layers.weight import Parameter, Weight
from hybridlm.loading.converted import listed_formats
from hybridlm.loading.model_files import ModelFiles, module_kind
from hybridlm.loading.narrow_format import NarrowFormat, common_format
from hybridlm.loading.narrowing import narrow_while_loading, steers
from hybridlm.loading.weights import all_parameters, find_weights, tensor_shapes
from hybridlm.models.decoder import Decoder
from hybridlm.models.draft_layer import DraftLayer
from hybridlm.models.sources import EACH_EXPERT
from hybridlm.options import Options
from pallas_kernels import Backend
from pallas_kernels.narrow_matmul import Number

logger = logging.getLogger(__name__)


def stored_numbers(files: ModelFiles) -> set[Number]:
    """Of the narrow weights, by the small files alone. Empty for a wide checkpoint."""
    schemes = files.quantization.schemes if files.quantization else ()
    return {scheme.number for scheme in schemes} | {form.number for form in listed_formats(files).values()}


def number_to_round_to(options: Options, files: ModelFiles) -> Number | None:
    """The option `quantization`, unless the checkpoint is quantized already."""
    if not (numbers := stored_numbers(files)):
        return cast(Number | None, options.quantization)
    if options.quantization is None or (options.quantization == "fp8" and numbers == {"fp8"}):
        return None
    raise ValueError(
        f"quantization={options.quantization!r} is for a wide checkpoint, and {options.model} is quantized already, "
        f"to {' and '.join(sorted(numbers))}. Leave the option out."
    )


def narrow_as_planned(
    options: Options,
    files: ModelFiles,
    model: Decoder,
    tower: VisionTower | None,
    draft: DraftLayer | None,
    backend: Backend,
) -> None:
    """By the option `quantization`, or else as configured. It fetches no weights."""
    if number := number_to_round_to(options, files):
        for module in filter(None, (model, draft)):
            narrow_while_loading(module, number, options.tensor_parallel_size, backend)
    elif stored_numbers(files):
        narrow_as_configured(files, model, tower, draft, options.tensor_parallel_size, backend)


def narrow_as_configured(
    files: ModelFiles,
    model: Decoder,
    tower: VisionTower | None,
    draft: DraftLayer | None,
    devices: int,
    backend: Backend,
) -> None:
    """By the small files alone, which is all that there is for random weights, and before a download."""
    listed = listed_formats(files)
    for name, param in all_parameters(model, tower, draft).items():
        if _may_be_narrow(name, param):
            parts = tensor_shapes(name, param).items()
            formats = [listed.get(part) or _configured(files, part, shape) for part, shape in parts]
            _set_format(param, common_format(formats), devices, backend)


def narrow_as_stored(
    files: ModelFiles,
    model: Decoder,
    tower: VisionTower | None,
    draft: DraftLayer | None,
    devices: int,
    backend: Backend,
    load_format: str = "auto",
) -> None:
    """By the headers of the weights, which this fetches and checks. It overrides `narrow_as_configured`."""
    mixed = []
    for found in find_weights(model, tower, files, load_format, draft):
        if _may_be_narrow(found.name, found.param):
            _set_format(found.param, form := found.narrow_format, devices, backend)
            if form is None and any(part.narrow or part.mixed for part in found.parts.values()):
                mixed.append(found.name)
    if mixed:
        logger.warning(
            "%d of the parameters are widened to %s, as their parts differ in format or in the order of their inputs. "
            "The first is %s.",
            *(len(mixed), model.dtype.name, mixed[0]),
        )


def _may_be_narrow(name: str, param: Parameter) -> bool:
    """The files know a convolution by its kernel's axes, so their groups are not those of its matrix."""
    value = param.get_value()
    return isinstance(value, Weight) and value.shape == param.whole_shape and not steers(name)


def _configured(files: ModelFiles, name: str, shape: tuple[int, ...]) -> NarrowFormat | None:
    if files.quantization is None:
        return None
    # Quantizing tools take the experts apart, and the first stands for all.
    source = max(files.tensor_sources(name), key=lambda source: EACH_EXPERT in source.name)
    scheme = files.quantization.scheme_of(source.name.replace(EACH_EXPERT, "0"), module_kind(name))
    return None if scheme is None or (scheme.number in ("int4", "fp4") and shape[-1] % 2) else scheme.usual_format


def _set_format(param: Parameter, form: NarrowFormat | None, devices: int, backend: Backend) -> None:
    param.set_value(Weight(jax.ShapeDtypeStruct(param.whole_shape, param.dtype)))
    if form is not None:
        narrow(param, form.describe(param.whole_shape), devices, backend)
