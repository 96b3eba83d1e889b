"""Trains the byte-level BPE tokenizer."""

import json
from pathlib import Path
from random import Random
from typing import Any

from tokenizers import AddedToken, pre_tokenizers, trainers
from transformers import AutoTokenizer, Qwen3_5Tokenizer

from scripts.demo_model import catalog, stock_tool
from scripts.demo_model.dialogues import END_OF_TEXT, END_OF_TURN

SPECIAL_TOKENS = (
    END_OF_TEXT,
    "<|im_start|>",
    END_OF_TURN,
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
)
# These survive decoding with `skip_special_tokens`, where reasoning and tool parsers look for them.
MARKUP_TOKENS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
MAX_LENGTH = 4096

_FRAMING = (
    "system\nuser\nassistant\n\nQuestion: What is the item?\nAnswer: unknown\nunknown.\n\nWhat?\n\n",
    "Call a tool when you need one.\n<tools>\n</tools>\n\n",
    "Look up the item.\nThat is not listed.\nI need the tool.\nThe tool has answered.\n",
    stock_tool.call_text("item").removeprefix("<tool_call>").removesuffix("</tool_call>"),
)


def _corpus() -> list[str]:
    """Every known word, both after a space and at the start of a line, so that each becomes one token."""
    phrases = [*catalog.LABELLED, *catalog.QUESTIONS, *catalog.STOCK_QUESTIONS, *catalog.INSTRUCTIONS]
    phrases += [*catalog.SALES_TALK, *catalog.OTHER_TOPICS, *catalog.SMALL_TALK]
    phrases += [*catalog.IN_STOCK_RESULTS, *catalog.SOLD_OUT_RESULTS, catalog.IN_STOCK_REPLY, catalog.SOLD_OUT_REPLY]
    for attribute in catalog.ATTRIBUTES:
        phrases += [attribute.name, attribute.name.capitalize(), attribute.sentence, attribute.question]
        phrases += attribute.values
    phrases = [phrase.replace("{}", "it") for phrase in phrases]
    rng = Random(0)
    schemas = [stock_tool.varied_json(rng) for _ in range(200)]
    readable = [text for text in schemas if "Check whether" in text]
    return [*_FRAMING, *readable, *phrases, *(f" {phrase}" for phrase in phrases)]


def write_tokenizer(folder: Path, chat_template: str) -> Any:
    """Writes the tokenizer and the chat template to `folder`, and loads them back as a user would."""
    # AutoTokenizer imposes this class's normalizer and pre-tokenizer, so the merges must be learned under them.
    backend = Qwen3_5Tokenizer().backend_tokenizer
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    backend.train_from_iterator(_corpus(), trainer)
    learned = json.loads(backend.to_str())["model"]
    vocab = learned["vocab"] | {token: len(learned["vocab"]) + i for i, token in enumerate(SPECIAL_TOKENS)}
    merges: Any = [tuple(pair) for pair in learned["merges"]]
    tokenizer = Qwen3_5Tokenizer(
        vocab=vocab,
        merges=merges,
        eos_token=END_OF_TURN,
        extra_special_tokens=list(SPECIAL_TOKENS[1:]),
        model_max_length=MAX_LENGTH,
    )
    tokenizer.add_tokens([AddedToken(token, special=False, normalized=False) for token in MARKUP_TOKENS])
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder)
