"""What a checkpoint's config says of its quantization, in the same terms for every maker."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Literal, NamedTuple

import numpy as np

from hybridlm.loading.narrow_format import NarrowFormat
from pallas_kernels.narrow_matmul import Number

type Kind = Literal["Linear", "Embedding"]
KINDS = ("Linear", "Embedding")

# A config names modules as the model had them in memory, and the files may have another of these prefixes.
_SAME_PREFIXES = (
    ("model.visual.", "visual."),
    ("model.language_model.", "language_model.model.", "backbone.", "model."),
)


class UnsupportedError(ValueError):
    """Its text names the scheme, as in `GPTQ with 3 bits`."""


@dataclass(frozen=True)
class Scheme:
    """How one matrix is quantized."""

    number: Number
    scaled_by: Literal["tensor", "channel", "tensor or channel", "group", "block"]
    group: int | None = None
    """The inputs of a group or a block."""
    block_rows: int = 1
    zero_points: bool = False
    reordered: bool = False
    """The groups may follow the order of the activations, and not that of the inputs."""
    gptq_version: Literal[1, 2] | None = None
    """For GPTQ's layout. Version 1 stores each zero point less one."""
    scale_suffix: str = "_scale"

    @property
    def usual_format(self) -> NarrowFormat:
        """Only the files tell the dtype of the scales. This has the one that releases use."""
        scales: Any = "float16" if self.gptq_version else "bfloat16" if self.group else "float32"
        is_fp4 = self.number == "fp4"
        dtype = np.dtype("uint8" if is_fp4 else scales)
        return NarrowFormat(self.number, self.group, dtype, self.zero_points, is_fp4, self.reordered)


class Rule(NamedTuple):
    matches: Callable[[str], object]
    """Takes a module's name."""
    scheme: Scheme | None
    """None leaves the module wide."""
    kinds: tuple[str, ...] = ("Linear",)


class Quantization:
    """The first rule that matches a module holds for it, and without one it is wide."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._rules = tuple(rules)
        self.schemes = tuple(dict.fromkeys(rule.scheme for rule in self._rules if rule.scheme))

    def scheme_of(self, tensor: str, kind: Kind = "Linear") -> Scheme | None:
        names = _spellings(tensor.removesuffix(".weight"))
        return next((rule.scheme for rule in self._rules if kind in rule.kinds and any(map(rule.matches, names))), None)


def _spellings(module: str) -> list[str]:
    for prefixes in _SAME_PREFIXES:
        for own in prefixes:
            if module.startswith(own):
                return [prefix + module.removeprefix(own) for prefix in prefixes]
    return [module]


def any_module(_name: str) -> bool:
    return True


def within(paths: Iterable[str]) -> Callable[[str], bool]:
    """Matches a module whose name has one of these runs of whole components. `*` stands for any text.

    A config may list every expert's projections, so the plain paths are looked up in a set.
    """
    runs = {re.sub(r"^\.\*", "*", path).strip(".") for path in paths}
    patterns = (re.escape(run).replace(r"\*", ".*") for run in runs if "*" in run)
    wildcards = re.compile(rf"(?:^|\.)(?:{'|'.join(patterns)})(?:\.|$)")

    def matches(name: str) -> bool:
        parts = name.split(".")
        own = (".".join(parts[start:end]) for start, end in combinations(range(len(parts) + 1), 2))
        return not runs.isdisjoint(own) or bool(wildcards.search(name))

    return matches


def by_scheme(schemes: Mapping[str, Scheme | None]) -> dict[Scheme | None, set[str]]:
    """The names that share each scheme, which one rule can then cover."""
    result: dict[Scheme | None, set[str]] = {}
    for name, scheme in schemes.items():
        result.setdefault(scheme, set()).add(name)
    return result


def regex(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}.") from None


def names(settings: Mapping[str, Any], *keys: str) -> list[str]:
    """The modules that are listed under any of these keys. A list may hold lists."""

    def flat(key: str, value: object) -> list[str]:
        if isinstance(value, list):
            return [name for item in value for name in flat(key, item)]
        if not isinstance(value, str):
            raise ValueError(f"{key} must be a list of names, and has {value!r}.")
        return [value]

    return [name for key in keys for name in flat(key, settings.get(key) or [])]


def objects(settings: Mapping[str, Any], key: str) -> Mapping[str, Mapping[str, Any]]:
    value = settings.get(key) or {}
    if not isinstance(value, Mapping) or not all(isinstance(item, Mapping) for item in value.values()):
        raise ValueError(f"{key} must map names to objects.")
    return value


def positive(key: str, value: object) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{key} must be a positive integer, and is {value!r}.")
    return value


def block_shape(key: str, value: object) -> tuple[int, int]:
    if not isinstance(value, list) or len(value) != 2:
        raise ValueError(f"{key} must be a block's rows and columns, and is {value!r}.")
    return positive(key, value[0]), positive(key, value[1])
