"""Writes a model again as a folder of converted weights, with its config and tokenizer."""

import json
import logging
import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np

from hybridlm.layers.narrow_weight import NarrowWeight
from hybridlm.layers.rounding import round_like
from hybridlm.layers.weight import Parameter
from hybridlm.loading.converted import write_weights
from hybridlm.loading.draft import find_draft_layer
from hybridlm.loading.formats import number_to_round_to
from hybridlm.loading.model_files import CONVERTED_DATA, ModelFiles
from hybridlm.loading.narrow_format import NarrowFormat
from hybridlm.loading.narrowing import narrow_while_loading
from hybridlm.loading.quantization import configs
from hybridlm.loading.storage import NoDraftLayerError, sync
from hybridlm.loading.vision import Vision, find_vision
from hybridlm.loading.weights import read_weights
from hybridlm.models.decoder import Decoder
from hybridlm.options import Options
from pallas_kernels.narrow_matmul import NarrowMatrix, Number

logger = logging.getLogger(__name__)


def convert_model(options: Options, destination: str | os.PathLike[str]) -> None:
    """With dtype auto, tensors stay as stored, narrow ones too. A failure leaves the destination as it was."""
    if not os.fspath(destination) or "://" in os.fspath(destination):
        raise ValueError(f"The destination must be a local folder, got {os.fspath(destination)!r}.")
    folder = Path(destination).expanduser()
    try:
        is_new = not folder.exists()
        if not is_new and (not folder.is_dir() or any(folder.iterdir())):
            raise ValueError(f"{destination} exists already. Give a new folder, or an empty one.")
        files = ModelFiles(options.model, options.revision, options.download_dir, options.hf_overrides)
        number = number_to_round_to(options, files)
        (folder / CONVERTED_DATA).mkdir(parents=True)  # of two runs at once, only one gets past this
        try:
            _write(files, options, number, folder)
        except BaseException:
            _empty(folder)
            if is_new:
                folder.rmdir()
            raise
    except OSError as error:
        raise ValueError(f"Cannot write the converted model to {destination}: {error}") from error


def _empty(folder: Path) -> None:
    for path in folder.iterdir():
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def _write(files: ModelFiles, options: Options, number: Number | None, folder: Path) -> None:
    model = Decoder(files.config, "bfloat16" if options.dtype == "auto" else options.dtype)
    vision = find_vision(files, options, model.dtype)
    tower = vision.tower if isinstance(vision, Vision) else None
    draft = None
    read = partial(read_weights, model, tower, files, keep_narrow=options.dtype == "auto" or bool(options.quantization))
    try:
        draft = find_draft_layer(files, model)
        weights = read(draft=draft)
    except NoDraftLayerError as error:
        if draft is not None:  # other families are not expected to have one
            logger.warning("The model is converted without a draft layer. %s", error.reason)
        weights = read()
    if number is not None:
        for module in filter(None, (model, draft)):
            narrow_while_loading(module, number, 1, "xla")
    write_weights(folder, ((name, _as_written(whole, param, options.dtype)) for name, param, whole in weights))
    # The manifest gives each tensor's format, so nothing else may speak of one.
    for path in (path for path in files.small_files() if path.name not in configs.FILES):
        copy = folder / path.relative_to(files.folder)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
    outdated = {*configs.KEYS, *(["vision_config"] if tower is None else [])}
    settings = {key: value for key, value in files.settings.items() if key not in outdated}
    if isinstance(text := settings.get("text_config"), dict):
        settings["text_config"] = {key: value for key, value in text.items() if key not in configs.KEYS}
    # Last, as no folder loads without it.
    sync(*folder.rglob("*"), folder)
    (folder / "config.json").write_text(json.dumps(settings, indent=2))
    sync(folder / "config.json", folder)


def _as_written(whole: np.ndarray | NarrowMatrix, param: Parameter, dtype: str) -> np.ndarray | NarrowMatrix:
    if isinstance(whole, NarrowMatrix):
        return whole
    if isinstance(weight := param.get_value(), NarrowWeight):
        return round_like(NarrowFormat.of(weight.values).describe(whole.shape), whole)
    return whole if dtype == "auto" else whole.astype(param.dtype)
