"""Command-line flags for the engine's options and for sampling."""

import json
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Collection
from dataclasses import fields
from typing import Any

from hybridlm import SamplingParams
from hybridlm.options import Options

_SAMPLING_FLAGS = (
    ("temperature", float),
    ("top_p", float),
    ("top_k", int),
    ("min_p", float),
    ("presence_penalty", float),
    ("frequency_penalty", float),
    ("repetition_penalty", float),
)


def add_engine_flags(parser: ArgumentParser, only: Collection[str] | None = None) -> None:
    group = parser.add_argument_group("engine options")
    for option in fields(Options):
        rules = option.metadata
        if not rules or (only is not None and option.name not in only):
            continue
        if rules["kind"] is bool:
            group.add_argument(_flag(option.name), action=BooleanOptionalAction, default=SUPPRESS, help=rules["help"])
        else:
            group.add_argument(
                _flag(option.name),
                type=rules["kind"],
                choices=rules.get("choices"),
                default=SUPPRESS,
                help=rules["help"],
            )


def engine_options(arguments: Namespace) -> dict[str, Any]:
    """The options that were given, as keywords of `LLM`."""
    return {name: value for name, value in vars(arguments).items() if name in Options.__dataclass_fields__}


def as_flags(options: dict[str, Any]) -> list[str]:
    """The flags that `engine_options` would read these options from."""
    return [
        _flag(name if value else f"no_{name}")
        if isinstance(value, bool)
        else f"{_flag(name)}={value if isinstance(value, str) else json.dumps(value)}"
        for name, value in options.items()
    ]


def add_sampling_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    group.add_argument("--max-tokens", type=int, default=512, help="default: %(default)s")
    group.add_argument("--stop", action="append", metavar="TEXT", help="end the answer before this text; repeatable")
    defaults = SamplingParams(temperature=0)
    for name, kind in _SAMPLING_FLAGS:
        group.add_argument(_flag(name), type=kind, default=getattr(defaults, name), help="default: %(default)s")


def sampling_params(arguments: Namespace) -> SamplingParams:
    settings = {name: getattr(arguments, name) for name, _ in _SAMPLING_FLAGS}
    return SamplingParams(max_tokens=arguments.max_tokens, stop=arguments.stop, **settings)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
