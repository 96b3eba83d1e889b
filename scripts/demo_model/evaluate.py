"""Exact-match accuracy on held-out listings, through the real chat template."""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

import torch

from scripts.demo_model import stock_tool
from scripts.demo_model.catalog import ATTRIBUTES
from scripts.demo_model.dialogues import END_OF_TEXT, END_OF_TURN
from scripts.demo_model.listings import Listing, make_listing, make_question, plain_form

Message = dict[str, Any]


@dataclass(frozen=True)
class Case:
    prompt: str
    expected: str
    """Everything that the model must write, its stop token included."""


def _chat(tokenizer: Any, messages: list[Message], thought: str | None, answer: str, tools: Any = None) -> Case:
    prompt = tokenizer.apply_chat_template(
        messages, tools=tools, tokenize=False, add_generation_prompt=True, enable_thinking=thought is not None
    )
    return Case(prompt, (f"{thought}\n</think>\n\n" if thought else "") + answer + END_OF_TURN)


def _user(content: str) -> Message:
    return {"role": "user", "content": content}


def _cases(tokenizer: Any, rng: Random, listing: Listing) -> Iterator[tuple[str, Case]]:
    """One case of each form. Four questions in five ask for an attribute that the listing states."""

    def ask() -> tuple[str, str, str]:
        stated = [attribute for attribute in ATTRIBUTES if attribute.name in listing.facts]
        missing = [attribute for attribute in ATTRIBUTES if attribute not in stated]
        attribute = rng.choice(missing if missing and rng.random() < 0.2 else stated)
        return make_question(rng, attribute), f"Look up the {attribute.name}.", listing.answer(attribute)

    def either(thought: str) -> str | None:
        return rng.choice((thought, None))

    def opening(question: str) -> list[Message]:
        return rng.choice(([_user(listing.text + question)], [system, _user(question)]))

    system = {"role": "system", "content": listing.text}
    question, _, answer = ask()
    yield "plain completion", Case(listing.text + plain_form(question), f" {answer}{END_OF_TEXT}")
    for mode in ("off", "on"):
        for place in ("user", "system"):
            question, thought, answer = ask()
            messages = [_user(listing.text + question)] if place == "user" else [system, _user(question)]
            case = _chat(tokenizer, messages, thought if mode == "on" else None, answer)
            yield f"listing in the {place} message, thinking {mode}", case

    question, thought, answer = ask()
    messages = opening(question)
    for _ in range(rng.randint(1, 4)):
        messages.append({"role": "assistant", "content": answer})
        question, thought, answer = ask()
        messages.append(_user(question))
    yield "follow-up turn", _chat(tokenizer, messages, either(thought), answer)

    tools = [stock_tool.varied_schema(rng)]
    question, thought, answer = ask()
    yield "attribute question with the tool given", _chat(tokenizer, opening(question), either(thought), answer, tools)

    about = listing if rng.random() < 0.7 else None
    question, product = stock_tool.make_stock_question(rng, about)
    messages = opening(question) if about else [_user(question)]
    reasoning = either("I need the tool.")
    yield "tool call", _chat(tokenizer, messages, reasoning, stock_tool.call_text(product), tools)

    result, reply = stock_tool.make_result(rng)
    call = {"type": "function", "function": {"name": stock_tool.NAME, "arguments": {stock_tool.PARAMETER: product}}}
    messages.append({"role": "assistant", "content": None, "reasoning_content": reasoning, "tool_calls": [call]})
    messages.append({"role": "tool", "content": result})
    yield "reply to the tool's result", _chat(tokenizer, messages, either("The tool has answered."), reply, tools)


@torch.no_grad()
def _is_greedy_output(model: Any, tokenizer: Any, case: Case) -> bool:
    """Greedy decoding writes a text exactly when each of its tokens is the likeliest after those before it."""
    prompt, expected = tokenizer.encode(case.prompt), tokenizer.encode(case.expected)
    logits = model(torch.tensor([prompt + expected[:-1]]), logits_to_keep=len(expected), use_cache=False).logits
    return logits[0].argmax(-1).tolist() == expected


def evaluate(model: Any, tokenizer: Any, rng: Random, listings: int) -> dict[str, int]:
    """How many of `listings` cases pass, by form. A third of the listings are short."""
    passed: dict[str, int] = {}
    for index in range(listings):
        size = rng.randint(3, 6) if index % 3 == 0 else rng.randint(7, len(ATTRIBUTES))
        for form, case in _cases(tokenizer, rng, make_listing(rng, size, held_out=True)):
            passed[form] = passed.get(form, 0) + _is_greedy_output(model, tokenizer, case)
    return passed
