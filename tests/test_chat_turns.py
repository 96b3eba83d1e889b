"""Long chats with the embedded model, whose template drops earlier think blocks. Each turn pays for what is new."""

import re
from itertools import pairwise

import pytest

from hybridlm import LLM, SamplingParams
from tests.demo import EXAMPLE, LIMITS, demo_llm

PARAMS = SamplingParams(temperature=0, max_tokens=40, logprobs=5)
# The number of turns, whether the model thinks, and the form of the prompt.
CHATS = [
    (3, True, "chat"),
    (3, False, "token ids"),
    *(
        pytest.param(10, thinking, form, marks=pytest.mark.slow)
        for thinking in (True, False)
        for form in ("chat", "token ids")
    ),
]


@pytest.fixture(scope="module")
def engine():
    limits = LIMITS | {"max_num_seqs": 2, "num_snapshot_slots": 4}
    return LLM("demo", enable_linear_replayssm=True, enforce_eager=True, **limits)


class Conversation:
    def __init__(self, llm, *, thinking, form, tools=None):
        llm.reset_prefix_cache()
        self.llm, self.thinking, self.form, self.tools = llm, thinking, form, tools
        self.messages = [{"role": "system", "content": EXAMPLE["listing"]}]

    def send(self, role, content):
        """Returns the result, checked against an engine with an empty cache, and adds the answer to the history."""
        self.messages.append({"role": role, "content": content})
        variables = {"enable_thinking": self.thinking}
        if self.form == "chat":
            (result,) = self.llm.chat(self.messages, PARAMS, tools=self.tools, chat_template_kwargs=variables)
        else:
            tokenizer = self.llm.get_tokenizer()
            text = tokenizer.apply_chat_template(
                self.messages, tools=self.tools, add_generation_prompt=True, tokenize=False, **variables
            )
            (result,) = self.llm.generate({"prompt_token_ids": tokenizer.encode(text)}, PARAMS)
        (right,) = demo_llm().generate({"prompt_token_ids": result.prompt_token_ids}, PARAMS)
        assert (result.outputs[0].token_ids, 0) == (right.outputs[0].token_ids, right.num_cached_tokens)
        for ours, theirs in zip(result.outputs[0].logprobs, right.outputs[0].logprobs, strict=True):
            values = [[entry.logprob for entry in entries.values()] for entries in (ours, theirs)]
            assert values[0] == pytest.approx(values[1], abs=1e-3)

        thought, _, reply = result.outputs[0].text.rpartition("</think>")
        message = {"role": "assistant", "content": reply.strip(), "reasoning_content": thought.strip()}
        if call := re.search(r"<function=(\w+)>\n<parameter=(\w+)>\n(.*)\n", reply):
            message |= {"content": "", "tool_calls": [{"function": {"name": call[1], "arguments": {call[2]: call[3]}}}]}
        self.messages.append(message)
        return result


def computed(result):
    return len(result.prompt_token_ids) - result.num_cached_tokens


@pytest.mark.parametrize(("turns", "thinking", "form"), CHATS)
def test_later_turns_cost_the_same(engine, turns, thinking, form):
    conversation = Conversation(engine, thinking=thinking, form=form)
    first, *later = (conversation.send("user", "What is the color?") for _ in range(turns))
    assert len({computed(result) for result in later}) == 1
    assert computed(later[0]) < 30 < computed(first)


@pytest.mark.parametrize(("turns", "thinking", "form"), CHATS)
def test_turns_with_tool_loops(engine, turns, thinking, form):
    conversation = Conversation(engine, thinking=thinking, form=form, tools=[EXAMPLE["tool"]])
    asked = []
    for _ in range(turns):
        asked.append(previous := conversation.send("user", EXAMPLE["tool_question"]))
        assert len(asked) > 1 or "tool_calls" in conversation.messages[-1]
        for _ in range(3):  # more snapshots than there are slots
            result = conversation.send("tool", '{"in_stock": true}')
            answered = previous.prompt_token_ids + previous.outputs[0].token_ids
            if len(asked) == 1 and previous is asked[0]:
                assert result.num_cached_tokens == len(answered)
            assert computed(result) < 70
            previous = result
    for earlier, result in pairwise(asked):
        # All but the generation prompt: the snapshot from before the loop has outlived it.
        assert len(earlier.prompt_token_ids) - 8 <= result.num_cached_tokens < len(earlier.prompt_token_ids)


def test_the_snapshot_from_before_a_tool_loop_outlives_a_restart_within_the_loop(engine, tmp_path):
    conversation = Conversation(engine, thinking=True, form="chat", tools=[EXAMPLE["tool"]])
    first = conversation.send("user", EXAMPLE["tool_question"])
    engine.save_prefix_cache(tmp_path)
    engine.reset_prefix_cache()
    engine.load_prefix_cache(tmp_path)
    for _ in range(4):
        conversation.send("tool", '{"in_stock": true}')
    assert conversation.send("user", "What is the color?").num_cached_tokens >= len(first.prompt_token_ids) - 8


def test_with_the_option_off_a_turn_is_still_right_and_gets_no_boundary():
    # The slots that no sequence reserves go to snapshots, so that the pools keep their usual shapes.
    limits = LIMITS | {"num_snapshot_slots": LIMITS["num_snapshot_slots"] + LIMITS["max_num_seqs"]}
    llm = LLM("demo", mamba_save_last_snapshot=False, enforce_eager=True, **limits)
    conversation = Conversation(llm, thinking=True, form="chat")
    assert [conversation.send("user", "What is the color?").num_cached_tokens for _ in range(2)] == [0, 0]
