"""Finished requests as OpenAI's `chat.completion` and `text_completion` objects."""

import codecs
import json
import time
from collections.abc import Sequence
from typing import Any

from hybridlm import CompletionOutput, Logprob, RequestOutput
from hybridlm.engine import Tokenizer, is_byte_level, token_bytes
from serving.openai.body import Reading
from serving.openai.reply import end_of_prompt, split_thinking, split_tool_calls

_FLOOR = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class ResponseWriter:
    def __init__(self, model: str, tokenizer: Tokenizer | None) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._byte_level = tokenizer if tokenizer is not None and is_byte_level(tokenizer) else None

    def body(self, request_id: str, reading: Reading, results: list[RequestOutput]) -> dict[str, Any]:
        """`results` has one item for each prompt of the line."""
        choices: list[dict[str, Any]] = []
        for result in results:
            of_prompt = {} if reading.is_chat else _prompt_logprobs(result)  # one list for all its choices
            for output in result.outputs:
                choice: dict[str, Any] = {"index": len(choices), "finish_reason": output.finish_reason}
                if reading.is_chat:
                    choice |= self._chat_choice(f"{request_id}_{len(choices)}", reading, result, output)
                else:
                    logprobs = self._completion_logprobs(output, reading.top_logprobs)
                    choice |= {"text": output.text, "logprobs": logprobs}
                choices.append(choice | {"stop_reason": output.stop_reason} | of_prompt)
        prompt_tokens = sum(len(result.prompt_token_ids) for result in results)
        completion_tokens = sum(len(output.token_ids) for result in results for output in result.outputs)
        return {
            "id": f"{'chatcmpl' if reading.is_chat else 'cmpl'}-{request_id}",
            "object": "chat.completion" if reading.is_chat else "text_completion",
            "created": int(time.time()),
            "model": self._model,
            "choices": choices,
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": prompt_tokens + completion_tokens,
                "prompt_tokens_details": {"cached_tokens": sum(result.num_cached_tokens for result in results)},
            },
            **(_prompt_logprobs(results[0]) if reading.is_chat else {}),
        }

    def _chat_choice(
        self, choice_id: str, reading: Reading, result: RequestOutput, output: CompletionOutput
    ) -> dict[str, Any]:
        assert self._tokenizer is not None
        message: dict[str, Any] = {"role": "assistant", "content": output.text, "refusal": None}
        choice = {"message": message, "logprobs": self._chat_logprobs(output, reading.top_logprobs)}
        if reading.constrained:  # all of it is the answer, whatever tags it spells
            return choice
        thinking, text = split_thinking(output.text, end_of_prompt(self._tokenizer, result.prompt_token_ids))
        text, calls = split_tool_calls(text, reading.tools) if reading.tools else (text, [])
        message["content"] = text or (None if calls else "")
        if thinking is not None:
            message["reasoning_content"] = thinking
        if not calls:
            return choice
        message["tool_calls"] = [
            {
                "id": f"call_{choice_id}_{index}",
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for index, call in enumerate(calls if reading.parallel_tool_calls else calls[:1])
        ]
        return choice | {"finish_reason": "tool_calls" if output.finish_reason == "stop" else output.finish_reason}

    def _chat_logprobs(self, output: CompletionOutput, top: int) -> dict[str, Any] | None:
        if output.logprobs is None:
            return None
        content = [
            self._entry(token, step) | {"top_logprobs": [self._entry(other, step) for other in _ranked(step)[:top]]}
            for token, step in zip(output.token_ids, output.logprobs, strict=True)
        ]
        return {"content": content, "refusal": None}

    def _completion_logprobs(self, output: CompletionOutput, top: int) -> dict[str, Any] | None:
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


def _prompt_logprobs(result: RequestOutput) -> dict[str, Any]:
    return {} if result.prompt_logprobs is None else {"prompt_logprobs": for_prompt(result.prompt_logprobs)}


def for_prompt(steps: Sequence[dict[int, Logprob] | None]) -> list[dict[str, Any] | None]:
    return [{str(token): _as_in_vllm(entry) for token, entry in step.items()} if step else None for step in steps]


def _as_in_vllm(entry: Logprob) -> dict[str, Any]:
    return {"logprob": max(entry.logprob, _FLOOR), "rank": entry.rank, "decoded_token": entry.decoded_token}


def _ranked(step: dict[int, Logprob]) -> list[int]:
    return sorted(step, key=lambda token: step[token].rank)
