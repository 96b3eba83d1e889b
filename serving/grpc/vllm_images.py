"""vLLM's protocol carries an image as the client's own URL, or cut into patches by the gateway."""

from typing import Any

import ml_dtypes
import numpy as np
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from hybridlm.engine import PreprocessedImage
from serving.grpc.messages import set_fields

# These say again what the tensors and the token ids do. The cache key is our own hash: a client's could be forged.
_HINTS = ("im_token_id", "mm_placeholders", "mm_hashes", "batched_keys", "flat_keys", "keep_on_cpu_keys")
_TENSORS = ("image_grid_thw", "patches_per_image")
_DTYPES = ("float32", "bfloat16", "float16", "int64", "uint32")


def images_of(request: pb.GenerateRequest) -> list[Any]:
    if request.HasField("mm_inputs"):
        if request.HasField("media_refs"):
            raise ValueError("The request has both mm_inputs and media_refs. Give one of them.")
        return _preprocessed(request.mm_inputs)
    urls = []
    for item in set_fields(request.media_refs, ("items",)).get("items", ()):
        _check_modality(item.modality, "media_refs")
        urls.append(set_fields(item, ("modality", "url")).get("url", ""))
    return urls


def _preprocessed(inputs: pb.MultimodalInputs) -> list[PreprocessedImage]:
    _check_modality(inputs.modality, "mm_inputs")
    set_fields(inputs, ("pixel_values", "model_specific_tensors", "modality", *_HINTS))
    tensors = inputs.model_specific_tensors
    for name in tensors.keys() - _TENSORS:
        raise ValueError(f"The tensor {name[:100]!r} of mm_inputs is not supported.")
    if not inputs.HasField("pixel_values") or "image_grid_thw" not in tensors:
        raise ValueError("mm_inputs needs pixel_values and image_grid_thw.")
    grids = _array("image_grid_thw", tensors["image_grid_thw"])
    return PreprocessedImage.split(_array("pixel_values", inputs.pixel_values), grids)


def _check_modality(modality: int, field: str) -> None:
    if modality not in (common_pb2.MODALITY_UNSPECIFIED, common_pb2.IMAGE):
        raise ValueError(f"{field} holds {common_pb2.Modality.Name(modality).lower()}, which is not supported.")


def _array(name: str, tensor: pb.TensorData) -> np.ndarray:
    """Inline only: shared memory would have us open a path that the client names."""
    data = set_fields(tensor, ("shape", "dtype", "inline")).get("inline", b"")
    if tensor.dtype not in _DTYPES:
        raise ValueError(f"{name} has the dtype {tensor.dtype[:100]!r}, and not one of {', '.join(_DTYPES)}.")
    try:
        return np.frombuffer(data, getattr(ml_dtypes, tensor.dtype, tensor.dtype)).reshape(tensor.shape)
    except ValueError as error:
        raise ValueError(f"The bytes of {name} do not match its shape and dtype: {error}") from None
