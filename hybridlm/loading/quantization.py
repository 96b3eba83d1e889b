"""FP8 with a scale for each block, which is undone on loading. Every other quantization is refused."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from jax.typing import DTypeLike

type BlockShape = tuple[int, int]

SCALE_SUFFIX = "_scale_inv"
ADVICE = "Use the model's bfloat16 release, or an FP8 one with block scales."


def block_shape(model: str, config: Mapping[str, Any], sidecar: Mapping[str, Any]) -> BlockShape | None:
    """None for a model that is not quantized. `sidecar` is `hf_quant_config.json`, which NVIDIA's ModelOpt writes."""
    # MLX and ModelOpt write `quantization`, and ModelOpt does so for a model that it has left as it was too.
    others = (place.get("quantization") for place in (config, sidecar))
    found = (other for other in others if isinstance(other, Mapping) and (other.get("bits") or other.get("quant_algo")))
    if not (settings := config.get("quantization_config") or next(found, None)):
        return None
    if not isinstance(settings, Mapping):
        settings = {"quant_method": settings}
    usual_method = "modelopt" if "quant_algo" in settings else "mlx" if "bits" in settings else "unnamed"
    method = settings.get("quant_method") or usual_method
    if method == "fp8":
        match settings.get("fmt") or "e4m3", settings.get("weight_block_size"):
            case "e4m3", [int(rows), int(columns)] if min(rows, columns) > 0:
                return rows, columns
            case "e4m3", None:
                method = "per-tensor fp8"
            case number_format, block:
                method = f"fp8 ({number_format}, weight_block_size={block!r})"
    if algorithm := settings.get("quant_algo"):
        method = f"{method} {algorithm}"
    raise ValueError(f"{model} uses {method} quantization, which is not supported. {ADVICE}")


def scale_shape(shape: tuple[int, ...], block: BlockShape) -> tuple[int, ...]:
    """The last blocks may be cut short."""
    return (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))


def dequantize(codes: np.ndarray, scales: np.ndarray, block: BlockShape, dtype: DTypeLike) -> np.ndarray:
    """`codes` are the bytes of E4M3 numbers, [..., rows, columns]. One row of blocks is in float32 at a time."""
    numbers = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    result = np.empty(codes.shape, dtype)
    for *stack, band in np.ndindex(scales.shape[:-1]):
        rows = (*stack, slice(band * block[0], (band + 1) * block[0]))
        factors = scales[*stack, band].astype(np.float32).repeat(block[1])[: codes.shape[-1]]
        result[rows] = numbers.take(codes[rows]) * factors
    return result
