"""What ties a stored row to its job. Both functions' results are part of the stored formats."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from hybridlm.engine import Options

# These decide the answers. Sizes and other options may change between runs, as after running out of memory.
_DECIDING = (
    *("revision", "seed", "dtype", "mm_processor_kwargs", "enable_mamba_checkpoint", "mamba_checkpoint_token"),
    *("generation_config", "quantization", "kv_cache_dtype"),
)


def deciding_settings(options: Options) -> dict[str, Any]:
    """The model, and those deciding options that are not at their default."""
    model, defaults = os.fspath(options.model), Options(model=options.model)
    folder = Path(model).expanduser()
    settings: dict[str, Any] = {"model": str(folder.resolve()) if model != "demo" and folder.is_dir() else model}
    settings |= {name: value for name in _DECIDING if (value := getattr(options, name)) != getattr(defaults, name)}
    if options.load_format == "dummy":
        settings["load_format"] = "dummy"
    if options.hf_overrides:
        # As a row will give it back. A config may hold Infinity, which a row may not.
        settings["hf_overrides"] = json.loads(json.dumps(dict(options.hf_overrides)), parse_constant=str)
    return settings


def job_id(*parts: object) -> str:
    """Of the JSON values that make one job differ from another."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
