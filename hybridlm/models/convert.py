"""Writes a model again as a folder of converted weights, with its config and tokenizer."""

import json
import os
import shutil
import uuid
from pathlib import Path

from hybridlm.models.checkpoint import Checkpoint
from hybridlm.models.converted import write_weights
from hybridlm.models.decoder import Decoder
from hybridlm.models.vision import Vision, find_vision
from hybridlm.models.weights import read_weights
from hybridlm.options import Options
from hybridlm.storage import sync


def convert_model(options: Options, destination: str | os.PathLike[str]) -> None:
    """The folder appears only when it is whole. With dtype auto, tensors stay as stored, but FP8 is bfloat16."""
    if not os.fspath(destination):
        raise ValueError("The destination must name a folder.")
    folder = Path(destination).expanduser().resolve()
    draft = folder.with_name(f"{folder.name}.partial-{uuid.uuid4().hex[:8]}")
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise ValueError(f"{destination} exists already. Give a new folder, or an empty one.")
        checkpoint = Checkpoint(options.model, options.revision, options.download_dir)
        draft.mkdir(parents=True)
        _write(checkpoint, options, draft)
        sync(*draft.rglob("*"), draft)
        os.replace(draft, folder)
        sync(folder.parent)
    except OSError as error:
        raise ValueError(f"Cannot write the converted model to {destination}: {error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write(checkpoint: Checkpoint, options: Options, folder: Path) -> None:
    model = Decoder(checkpoint.config, "bfloat16" if options.dtype == "auto" else options.dtype)
    vision = find_vision(checkpoint, options, model.dtype)
    tower = vision.tower if isinstance(vision, Vision) else None
    weights = read_weights(model, tower, checkpoint)
    keep = options.dtype == "auto"
    write_weights(folder, ((name, whole if keep else whole.astype(param.dtype)) for name, param, whole in weights))
    for path in checkpoint.small_files():
        copy = folder / path.relative_to(checkpoint.folder)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
    outdated = {"quantization_config", *(["vision_config"] if tower is None else [])}
    settings = {key: value for key, value in checkpoint.settings.items() if key not in outdated}
    (folder / "config.json").write_text(json.dumps(settings, indent=2))
