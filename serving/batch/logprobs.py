"""Log-probabilities in the two shapes that OpenAI gives them, and a prompt's in vLLM's."""

import codecs
from collections.abc import Sequence
from typing import Any

from hybridlm import CompletionOutput, Logprob
from hybridlm.engine import Tokenizer, is_byte_level, token_bytes

_FLOOR = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._byte_level = tokenizer if tokenizer is not None and is_byte_level(tokenizer) else None

    def for_chat(self, output: CompletionOutput, top: int) -> dict[str, Any] | None:
        if output.logprobs is None:
            return None
        content = [
            self._entry(token, step) | {"top_logprobs": [self._entry(other, step) for other in _ranked(step)[:top]]}
            for token, step in zip(output.token_ids, output.logprobs, strict=True)
        ]
        return {"content": content, "refusal": None}

    def for_completion(self, output: CompletionOutput, top: int) -> dict[str, Any] | None:
        """`top_logprobs` has the sampled token too."""
        if output.logprobs is None:
            return None
        columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        decoder, offset = codecs.getincrementaldecoder("utf-8")("replace"), 0
        for token, step in zip(output.token_ids, output.logprobs, strict=True):
            sampled = self._entry(token, step)
            entries = [*(self._entry(other, step) for other in _ranked(step)[:top]), sampled]
            columns["tokens"].append(sampled["token"])
            columns["token_logprobs"].append(sampled["logprob"])
            columns["top_logprobs"].append({entry["token"]: entry["logprob"] for entry in entries})
            columns["text_offset"].append(min(offset, len(output.text)))
            offset += len(decoder.decode(bytes(sampled["bytes"])))
        return columns

    def _entry(self, token: int, step: dict[int, Logprob]) -> dict[str, Any]:
        spelling = None if self._byte_level is None else self._byte_level.convert_ids_to_tokens(token)
        data = token_bytes(spelling) if isinstance(spelling, str) else (step[token].decoded_token or "").encode()
        try:
            text = data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:  # part of a character
            text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        return {"token": text, "logprob": max(step[token].logprob, _FLOOR), "bytes": list(data)}


def for_prompt(steps: Sequence[dict[int, Logprob] | None]) -> list[dict[str, Any] | None]:
    return [{str(token): _as_in_vllm(entry) for token, entry in step.items()} if step else None for step in steps]


def _as_in_vllm(entry: Logprob) -> dict[str, Any]:
    return {"logprob": max(entry.logprob, _FLOOR), "rank": entry.rank, "decoded_token": entry.decoded_token}


def _ranked(step: dict[int, Logprob]) -> list[int]:
    return sorted(step, key=lambda token: step[token].rank)
