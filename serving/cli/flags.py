"""Command-line flags for the engine's options and for sampling."""

from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Collection, Mapping
from dataclasses import fields
from types import MappingProxyType
from typing import Any

from hybridlm import SamplingParams
from hybridlm.engine import Options

# Unlike `SamplingParams`, a command gives a whole answer by default, and the same one each time.
_TERMINAL_DEFAULTS: Mapping[str, Any] = MappingProxyType({"max_tokens": 512, "temperature": 0})
_SAMPLING_FLAGS = (
    *("max_tokens", "temperature", "top_p", "top_k", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


def add_engine_flags(parser: ArgumentParser, only: Collection[str] | None = None) -> None:
    group = parser.add_argument_group("engine options")
    for option in fields(Options):
        rules = option.metadata
        if not rules or (only is not None and option.name not in only):
            continue
        valued = {"type": rules["kind"], "choices": rules.get("choices")}
        form: dict[str, Any] = {"action": BooleanOptionalAction} if rules["kind"] is bool else valued
        group.add_argument(flag_name(option.name), default=SUPPRESS, help=rules["help"], **form)


def engine_options(arguments: Namespace) -> dict[str, Any]:
    """The options that were given, as keywords of `LLM`."""
    return {name: value for name, value in vars(arguments).items() if name in Options.__dataclass_fields__}


def add_sampling_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("sampling", "The model's generation_config.json may change these defaults.")
    group.add_argument("--stop", action="append", metavar="TEXT", help="end the answer before this text; repeatable")
    defaults = SamplingParams(**_TERMINAL_DEFAULTS)
    for name in _SAMPLING_FLAGS:
        default = getattr(defaults, name)
        group.add_argument(flag_name(name), type=type(default), help=f"default: {default}")


def sampling_params(arguments: Namespace, model_defaults: Mapping[str, Any] | None = None) -> SamplingParams:
    """A flag that is given wins over the model's default, and that over ours."""
    given = {name: value for name in _SAMPLING_FLAGS if (value := getattr(arguments, name)) is not None}
    return SamplingParams(stop=arguments.stop, **{**_TERMINAL_DEFAULTS, **(model_defaults or {}), **given})


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")
