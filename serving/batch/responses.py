"""Finished requests as OpenAI's `chat.completion` and `text_completion` objects."""

import json
import time
from typing import Any

from hybridlm import CompletionOutput, RequestOutput
from hybridlm.engine import Tokenizer
from serving.batch.body import Reading
from serving.batch.logprobs import LogprobWriter, for_prompt
from serving.batch.reply import end_of_prompt, split_thinking, split_tool_calls


class ResponseWriter:
    def __init__(self, model: str, tokenizer: Tokenizer | None) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._logprobs = LogprobWriter(tokenizer)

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
                    logprobs = self._logprobs.for_completion(output, reading.top_logprobs)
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
        choice = {"message": message, "logprobs": self._logprobs.for_chat(output, reading.top_logprobs)}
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


def _prompt_logprobs(result: RequestOutput) -> dict[str, Any]:
    return {} if result.prompt_logprobs is None else {"prompt_logprobs": for_prompt(result.prompt_logprobs)}
