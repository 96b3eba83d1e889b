"""Finds a model's files, on disk or on the hub, and reads its settings."""

import json
import os
from pathlib import Path
from typing import Any

from hybridlm.models import qwen3_5
from hybridlm.validation import integer

DEMO_FOLDER = Path(__file__).parents[1] / "demo_model"
_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.py")


class Checkpoint:
    """From the hub, only the small files are fetched at first, so that a model is refused before its download."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None, download_dir: str | None = None) -> None:
        self._name = os.fspath(model)
        self._revision = revision
        self._download_dir = download_dir
        self.folder = DEMO_FOLDER if model == "demo" else Path(model).expanduser()
        self._on_hub = not self.folder.is_dir()
        if self._on_hub:
            self.folder = self._download(list(_SMALL_FILES))
        if not (self.folder / "config.json").is_file():
            raise ValueError(f"{self._name} has no config.json. Give a model in transformers' layout.")
        self.settings = self._read_json("config.json")
        self._check_supported()
        self.model_type: str = self.settings["model_type"]
        self.architectures: list[str] = self.settings.get("architectures") or []
        self.config = qwen3_5.decoder_config(self.settings)

    def tensor_names(self, path: tuple[str | int, ...]) -> list[str]:
        return qwen3_5.tensor_names(self.config, path)

    def tower_tensor_names(self, path: tuple[str | int, ...]) -> list[str]:
        return qwen3_5.tower_tensor_names(path)

    def image_processor(self) -> dict[str, Any]:
        """Its settings, or none. transformers saves them inside the processor's, and prefers those."""
        nested = self._read_json("processor_config.json").get("image_processor")
        return nested if isinstance(nested, dict) else self._read_json("preprocessor_config.json")

    def end_token_ids(self) -> set[int]:
        ids = set()
        for settings in (self.settings, self.settings.get("text_config"), self._read_json("generation_config.json")):
            value = (settings or {}).get("eos_token_id")
            for token in value if isinstance(value, list) else [] if value is None else [value]:
                ids.add(integer(f"eos_token_id in {self._name}", token, -1))
        return ids

    def shards(self) -> list[Path]:
        # As in transformers, a single file wins over an index, which an earlier save may have left behind.
        index = {} if (self.folder / _SINGLE_FILE).is_file() else self._read_json(_INDEX)
        names = sorted(set(index.get("weight_map", {}).values())) or [_SINGLE_FILE]
        folder = self._download(names) if self._on_hub else self.folder
        for name in names:
            if not (folder / name).is_file():
                raise ValueError(
                    f"The weight file {name} is missing from {self._name}. Download the checkpoint again in "
                    "safetensors format, or pass load_format='dummy' for random weights."
                )
        return [folder / name for name in names]

    def _check_supported(self) -> None:
        model_type = self.settings.get("model_type")
        if model_type not in qwen3_5.MODEL_TYPES:
            raise ValueError(
                f"Unsupported architecture {self.settings.get('architectures')} (model_type {model_type!r}) in "
                f"{self._name}. Use a dense Qwen3.5 model, such as Qwen/Qwen3.5-0.8B."
            )
        if quantization := self.settings.get("quantization_config"):
            raise ValueError(
                f"{self._name} uses {quantization.get('quant_method', 'a')} quantization, which is not supported. "
                "Use the model's bfloat16 release."
            )

    def _read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes()) if path.is_file() else {}
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object.")
        return content

    def _download(self, patterns: list[str]) -> Path:
        from huggingface_hub import snapshot_download  # slow to import, and a local folder does without

        try:
            return Path(
                snapshot_download(
                    self._name, revision=self._revision, allow_patterns=patterns, cache_dir=self._download_dir
                )
            )
        except Exception as error:  # the hub client passes on its HTTP library's errors too
            raise ValueError(
                f"The model {self._name!r} is not a folder, and fetching it from the Hugging Face hub failed. "
                f"Check the name and your connection, or try 'demo'. The hub client said: {error}"
            ) from error
