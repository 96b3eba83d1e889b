"""Reads the values of a `config.json`, with errors that name the key."""

from collections.abc import Mapping, Sequence
from typing import Any

from hybridlm.validation import boolean, integer, number
from pallas_kernels.checks import check_groups, check_head_size


class Settings:
    """One JSON object. A reader with no default requires its key."""

    def __init__(self, values: object, prefix: str = "") -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"{prefix.rstrip('.')} in config.json must be a JSON object.")
        self._values, self._prefix = values, prefix

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(key, default)

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key) or {}, f"{self._prefix}{key}.")

    def spelling(self, key: str, older_key: str) -> str:
        """Which of a setting's two names this file uses."""
        return older_key if older_key in self._values else key

    def size(self, key: str, default: int | None = None, *, minimum: int = 1, maximum: int | None = None) -> int:
        return integer(self.name(key), self.get(key, default), minimum, maximum)

    def head_size(self, key: str, default: int) -> int:
        size = self.size(key, default)
        check_head_size(self.name(key), size)
        return size

    def grouped(self, key: str, default: int | None, shared_key: str, shared: int | None) -> tuple[int, int]:
        """A number of heads or experts, and of their groups. Null for the latter means as many."""
        heads = self.size(key, default)
        shared = heads if self.get(shared_key, shared) is None else self.size(shared_key, shared)
        check_groups(key, heads, shared_key, shared)
        return heads, shared

    def positive(self, key: str, default: float) -> float:
        return number(self.name(key), self.get(key, default), above=0)

    def epsilon(self, key: str, default: float) -> float:
        return number(self.name(key), self.get(key, default), at_least=0)

    def flag(self, key: str, default: bool) -> bool:
        boolean(self.name(key), value := self.get(key, default))
        return value

    def require(self, key: str, supported: object) -> None:
        """`supported` is also the default."""
        if (value := self.get(key, supported)) != supported:
            raise ValueError(
                f"{self._prefix}{key}={value!r} in config.json is not supported. Use a checkpoint with {supported!r}."
            )

    def rotary(self) -> "Settings":
        """The rotary settings, which older files keep at the top level. Scaling is refused."""
        key = "rope_scaling" if self.get("rope_scaling") else "rope_parameters"
        older = {name: self._values[name] for name in ("rope_theta", "partial_rotary_factor") if name in self._values}
        merged = Settings({**older, **self.section(key)._values}, self._prefix)
        merged.require("rope_type" if merged.get("rope_type") else "type", "default")
        return merged

    def layers[T](self, key: str, kinds: Mapping[str, T], default: Sequence[str] | None, depth: int | None) -> list[T]:
        """What `kinds` has for each entry of a list, or each letter of a pattern."""
        names: Any = self.get(key) or default
        known = isinstance(names, Sequence) and all(isinstance(name, str) and name in kinds for name in names)
        if not known or len(names) != (depth or len(names)):
            raise ValueError(f"{self.name(key)} must be {depth or 'one or more'} entries out of {sorted(kinds)}.")
        return [kinds[name] for name in names]

    def name(self, key: str) -> str:
        return f"{self._prefix}{key} in config.json"
