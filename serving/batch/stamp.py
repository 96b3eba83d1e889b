"""What ties a row to its job. With it, the output alone says how far the job has come."""

import hashlib
import json
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from hybridlm.engine import Options

VERSION = 2
STAMP_KEY = "hybridlm"
# These decide the answers. Sizes and other options may change between runs, as after running out of memory.
_DECIDING = (
    *("revision", "seed", "dtype", "mm_processor_kwargs", "enable_mamba_checkpoint", "mamba_checkpoint_token"),
    "generation_config",
)


@dataclass(frozen=True)
class Stamp:
    input: str
    settings: dict[str, Any]
    """The model, and those deciding options that are not at their default."""
    version: int = VERSION
    """A job keeps the version that it began with, as that says what its lines mean."""

    @classmethod
    def of(cls, input_digest: str, options: Options) -> Self:
        model, defaults = os.fspath(options.model), Options(model=options.model)
        folder = Path(model).expanduser()
        settings: dict[str, Any] = {"model": str(folder.resolve()) if model != "demo" and folder.is_dir() else model}
        settings |= {name: value for name in _DECIDING if (value := getattr(options, name)) != getattr(defaults, name)}
        if options.load_format == "dummy":
            settings["load_format"] = "dummy"
        if options.hf_overrides:
            # As a row will give it back. A config may hold Infinity, which a row may not.
            settings["hf_overrides"] = json.loads(json.dumps(dict(options.hf_overrides)), parse_constant=str)
        return cls(input_digest, settings)

    @property
    def has_first_defaults(self) -> bool:
        """Whether `generation_config.json` is ignored whatever the option says, and -1 is a seed like any other."""
        return self.version == 1

    def in_version_1(self) -> Self:
        settings = {name: value for name, value in self.settings.items() if name != "generation_config"}
        return replace(self, settings=settings, version=1)

    def continuing(self, first_row: Any) -> Self:
        """The stamp for an output that begins with this row."""
        match first_row:
            case {"hybridlm": {"version": 1}}:
                return self.in_version_1()
        return self

    @cached_property
    def job(self) -> str:
        return hashlib.sha256(json.dumps([self.input, self.settings], sort_keys=True).encode()).hexdigest()[:16]

    def for_line(self, number: int) -> dict[str, Any]:
        return {"version": self.version, "line": number, "input": self.input, "settings": self.settings}

    def line_of(self, row: Any) -> int:
        """The line that a row of this job answers. For any other row, a ValueError that completes "The row ..."."""
        stamp = row.get(STAMP_KEY) if isinstance(row, dict) else None
        match stamp:
            case {"version": int(version)} if version > VERSION:
                raise ValueError(f"has format version {version}, and this release of hybridlm reads up to {VERSION}")
            case {"version": 1 | 2 as version, "line": int(number), "input": str(digest), "settings": dict(settings)}:
                if digest != self.input:
                    raise ValueError("answers another input, or this one before it was edited")
                if version != self.version:
                    raise ValueError(f"has format version {version}, and the rows before it have {self.version}")
                if settings != self.settings:
                    raise ValueError(f"was made with {json.dumps(settings)}, not {json.dumps(self.settings)}")
                return number
        raise ValueError("is damaged, or was not written by run-batch")
