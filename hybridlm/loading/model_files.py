"""Finds a model's files, on disk or on the hub, and reads its settings with `hf_overrides` applied."""

import json
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

from hybridlm.inputs.validation import integer
from hybridlm.loading.quantization.configs import read_quantization
from hybridlm.loading.quantization.scheme import Kind
from hybridlm.loading.storage import NoDraftLayerError
from hybridlm.models.families import FAMILIES, Family, qwen_draft, qwen_vision
from hybridlm.models.positions import ROTARY_KEYS, ROTARY_SECTIONS, rotary_parameters
from hybridlm.models.settings import Settings
from hybridlm.models.sources import Source
from hybridlm.sampling_params import SamplingParams

DEMO_FOLDER = Path(__file__).parents[1] / "demo_model"
CONVERTED_MANIFEST = "hybridlm_weights.json"
CONVERTED_DATA = "weights"
CONVERTED_DRAFT = "draft_weights"
TOWER_PREFIX = "visual."
DRAFT_PREFIX = qwen_draft.PREFIX
_SINGLE_FILE = "model.safetensors"
_DRAFT_FILE = "mtp.safetensors"
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.py")
# Where a model has one of these, it would answer differently without it and nothing would show why.
_DECIDING_FILES = (
    *("config.json", "generation_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json"),
)
# The keys that vLLM takes from generation_config.json, each with its name in `SamplingParams`.
_SAMPLING_KEYS = MappingProxyType(
    {name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
    | {"max_new_tokens": "max_tokens"}
)


class ModelFiles:
    """From the hub, only the small files are fetched at first, so that a model is refused before its download."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        revision: str | None,
        download_dir: str | None = None,
        hf_overrides: Mapping[str, Any] | None = None,
    ) -> None:
        self._name = os.fspath(model)
        self._revision = revision
        self._download_dir = download_dir
        self.folder = DEMO_FOLDER if model == "demo" else Path(model).expanduser()
        self.on_hub = not self.folder.is_dir()
        if self.on_hub:
            self.folder = self._download_small_files()
        if not (self.folder / "config.json").is_file():
            raise ValueError(f"{self._name} has no config.json. Give a model in transformers' layout.")
        self.settings = _overridden(self.read_json("config.json"), hf_overrides or {})
        self._family = self._find_family()
        self.model_type: str = self.settings["model_type"]
        self.architectures: list[str] = self.settings.get("architectures") or []
        self.config = self._family.decoder_config(self.settings)
        self.quantization = read_quantization(self._name, self.settings, self.read_json)

    @property
    def is_converted(self) -> bool:
        return (self.folder / CONVERTED_MANIFEST).is_file()

    def tensor_sources(self, name: str) -> list[Source]:
        """For a parameter of the decoder, or with their prefixes, of the vision tower or the draft layer."""
        if name.startswith(DRAFT_PREFIX):
            return qwen_draft.tensor_sources(self.config, name.removeprefix(DRAFT_PREFIX))
        if name.startswith(TOWER_PREFIX):
            return qwen_vision.tensor_sources(name.removeprefix(TOWER_PREFIX))
        return self._family.tensor_sources(self.config, name)

    def small_files(self) -> list[Path]:
        """Tokenizer, licence and the like, but neither the config nor a list of the weights."""
        patterns = (*_SMALL_FILES, "*.model", "LICENSE*", "additional_chat_templates/*.jinja")
        paths = {path for pattern in patterns for path in self.folder.glob(pattern) if path.is_file()}
        return sorted(path for path in paths if path.name not in ("config.json", _INDEX, CONVERTED_MANIFEST))

    def fetch(self, patterns: list[str]) -> Path:
        """The folder, once it has these files."""
        return self._download(patterns) if self.on_hub else self.folder

    def image_processor(self) -> dict[str, Any]:
        """Its settings, or none. transformers saves them inside the processor's, and prefers those."""
        nested = self.read_json("processor_config.json").get("image_processor")
        return nested if isinstance(nested, dict) else self.read_json("preprocessor_config.json")

    def end_token_ids(self) -> set[int]:
        ids = set()
        for settings in (self.settings, self.settings.get("text_config"), self.read_json("generation_config.json")):
            value = settings.get("eos_token_id") if isinstance(settings, dict) else None
            for token in value if isinstance(value, list) else [] if value is None else [value]:
                ids.add(integer(f"eos_token_id in {self._name}", token, -1))
        return ids

    def shards(self, *, draft: bool = False) -> list[Path]:
        """Files that hold only the draft layer are fetched only with `draft`."""
        # As in transformers, a single file wins over an index, which an earlier save may have left behind.
        index = {} if (self.folder / _SINGLE_FILE).is_file() else self.read_json(_INDEX)
        files = index.get("weight_map", {})
        if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
            raise ValueError(f"weight_map in {_INDEX} of {self._name} must map tensor names to file names.")
        if self.is_converted and not files and not (self.folder / _SINGLE_FILE).is_file():
            raise ValueError(f"{self._name} holds converted weights, not safetensors. Leave load_format at 'auto'.")
        needed = {file for tensor, file in files.items() if draft or not tensor.startswith(DRAFT_PREFIX)}
        names = sorted(needed) or [_SINGLE_FILE]
        if draft and not any(tensor.startswith(DRAFT_PREFIX) for tensor in files):
            if (self.fetch([_DRAFT_FILE]) / _DRAFT_FILE).is_file():
                names.append(_DRAFT_FILE)
            elif files:  # known before the download
                raise self.lacks_draft_layer()
        folder = self.fetch(names)
        for name in names:
            if not (folder / name).is_file():
                raise ValueError(
                    f"The weight file {name} is missing from {self._name}. Download the model again in "
                    "safetensors format, or pass load_format='dummy' for random weights."
                )
        return [folder / name for name in names]

    def lacks_draft_layer(self) -> NoDraftLayerError:
        return NoDraftLayerError(
            f"The weights of {self._name} lack it: they have no {DRAFT_PREFIX}* tensors, which fine-tunes often drop."
        )

    def _find_family(self) -> Family:
        model_type = self.settings.get("model_type")
        for family in FAMILIES:
            if model_type in family.MODEL_TYPES:
                return family
        raise ValueError(
            f"Unsupported architecture {self.settings.get('architectures')} (model_type {model_type!r}) in "
            f"{self._name}. Use a model of one of these families: {', '.join(family.NAME for family in FAMILIES)}."
        )

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes()) if path.is_file() else {}
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object.")
        return content

    def _download_small_files(self) -> Path:
        from huggingface_hub.errors import HFValidationError
        from huggingface_hub.utils import validate_repo_id

        if self.folder.is_file():
            raise ValueError(f"The model {self._name!r} is a file. Give the folder that holds config.json.")
        try:
            validate_repo_id(self._name)
        except HFValidationError:
            advice = "A model that is not a folder must be an id such as 'owner/name', or 'demo'."
            raise ValueError(f"No such folder: {self._name!r}. {advice}") from None
        return self._download(list(_SMALL_FILES), enough_offline=list(_DECIDING_FILES))

    def _download(self, patterns: list[str], enough_offline: list[str] | None = None) -> Path:
        """Offline, the hub client wants all of `patterns` in its cache, which another program may have filled."""
        from huggingface_hub import snapshot_download  # slow to import, and a local folder does without
        from huggingface_hub.errors import LocalEntryNotFoundError

        download = partial(snapshot_download, self._name, revision=self._revision, cache_dir=self._download_dir)
        try:
            try:
                return Path(download(allow_patterns=patterns))
            except LocalEntryNotFoundError:
                if enough_offline is None:
                    raise
                return Path(download(allow_patterns=enough_offline))
        except Exception as error:  # the hub client passes on its HTTP library's errors too
            raise ValueError(
                f"The model {self._name!r} is not a folder, and fetching it from the Hugging Face hub failed. "
                f"Check the name and your connection, or try 'demo'. The hub client said: {error}"
            ) from error


def module_kind(name: str) -> Kind:
    """The class that the owner of this parameter has in transformers, by which a quantization's config may name it."""
    return "Embedding" if name == "embed_tokens.weight" else "Linear"


def sampling_defaults(model: str, file: Mapping[str, Any]) -> Mapping[str, Any]:
    """Keywords of `SamplingParams`, from the content of generation_config.json."""
    defaults = {name: file[key] for key, name in _SAMPLING_KEYS.items() if file.get(key) is not None}
    try:
        SamplingParams(**defaults)
    except ValueError as error:
        raise ValueError(
            f"In generation_config.json of {model}: {error} Pass generation_config='vllm' to ignore these defaults."
        ) from None
    return MappingProxyType(defaults)


def _overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Objects are merged key by key. A change goes to the place that is read, or the file would silently win."""
    if isinstance(text := config.get("text_config"), Mapping) and text:
        for_text: Any = {key: value for key, value in overrides.items() if _is_decoder_key(key, config, text)}
        config = {**config, "text_config": _merged(text, for_text)}
        overrides = {key: value for key, value in overrides.items() if key in config or key not in for_text}
    elif isinstance(for_text := overrides.get("text_config"), Mapping):  # a release for text alone has it at the top
        overrides = {**{key: value for key, value in overrides.items() if key != "text_config"}, **for_text}
    return _merged(config, overrides)


def _is_decoder_key(key: str, config: Mapping[str, Any], text: Mapping[str, Any]) -> bool:
    if key in text or key in ROTARY_KEYS:
        return key != "model_type"
    return key not in config and not key.endswith(("_config", "_token_id"))


def _merged(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(values)
    for key, change in changes.items():
        both_objects = isinstance(change, Mapping) and isinstance(values.get(key), Mapping)
        result[key] = _merged(values[key], change) if both_objects and key not in ROTARY_KEYS else change
    if not changes.keys().isdisjoint(ROTARY_KEYS):
        rotary = _merged_rotary(values, changes)
        result = {key: value for key, value in result.items() if key not in ROTARY_KEYS} | {"rope_parameters": rotary}
    return result


def _merged_rotary(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The file and the change may spell these in different ways."""
    rotary, changed = rotary_parameters(Settings(values)), rotary_parameters(Settings(changes))
    if any(changes.get(key, {}) is None for key in ROTARY_SECTIONS):
        rotary["rope_type"] = "default"
    if "factor" in changed and "rope_type" not in changed and rotary.get("rope_type", "default") == "default":
        raise ValueError("hf_overrides gives a rotary factor, which does nothing without a rope_type such as 'yarn'.")
    return rotary | changed
