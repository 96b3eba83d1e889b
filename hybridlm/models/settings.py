"""Reads the values of a `config.json`, with errors that name the key."""

from collections.abc import Mapping, Sequence
from typing import Any

from hybridlm.inputs.validation import boolean, integer, number
from pallas_kernels.checks import check_groups, check_head_size

# Keys that change a decoder's mathematics in some family of transformers or of vLLM, and that no layer here follows.
_ABSENT_FEATURES = (
    *("attention_bias", "qkv_bias", "mlp_bias", "use_sliding_window", "attention_chunk_size", "per_layer_config"),
    *("attn_logit_softcapping", "final_logit_softcapping", "rope_interleaved", "dual_chunk_attention_config"),
)


class Settings(dict[str, Any]):
    """One JSON object. A reader with no default requires its key."""

    def __init__(self, values: object, prefix: str = "") -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"{prefix.rstrip('.')} in config.json must be a JSON object.")
        super().__init__(values)
        self._prefix = prefix

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key) or {}, f"{self._prefix}{key}.")

    def spelling(self, key: str, older_key: str) -> str:
        """Which of a setting's two names this file uses."""
        return older_key if older_key in self else key

    def size(self, key: str, default: int | None = None, *, minimum: int = 1, maximum: int | None = None) -> int:
        return integer(self.name(key), self.get(key, default), minimum, maximum)

    def head_size(self, key: str, default: int) -> int:
        size = default if self.get(key) is None else self.size(key)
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
        if self.get(key, supported) != supported:
            raise self._unsupported(key, f"Use a model with {supported!r}.")

    def choice(self, key: str, supported: tuple[str, ...]) -> str:
        """The first of `supported` is the default."""
        if (value := self.get(key) or supported[0]) not in supported:
            raise self._unsupported(key, f"It must be one of {', '.join(supported)}.")
        return value

    def require_off(self, *keys: str) -> None:
        for key in keys:
            if self.get(key):
                raise self._unsupported(key, "Use a model without it.")

    def require_plain_layers(self) -> None:
        """For a decoder's settings. Qwen's files name a sliding window that they do not use."""
        self.require_off(*_ABSENT_FEATURES, *([] if "use_sliding_window" in self else ["sliding_window"]))
        self.require("is_causal", True)

    def layers[T](self, key: str, kinds: Mapping[str, T], default: Sequence[str] | None, depth: int | None) -> list[T]:
        """What `kinds` has for each entry of a list, or each letter of a pattern."""
        names: Any = self.get(key) or default
        known = isinstance(names, Sequence) and all(isinstance(name, str) and name in kinds for name in names)
        if not known or len(names) != (depth or len(names)):
            raise ValueError(f"{self.name(key)} must be {depth or 'one or more'} entries out of {sorted(kinds)}.")
        return [kinds[name] for name in names]

    def name(self, key: str) -> str:
        return f"{self._prefix}{key} in config.json"

    def _unsupported(self, key: str, advice: str) -> ValueError:
        return ValueError(f"{self._prefix}{key}={self[key]!r} in config.json is not supported. {advice}")
