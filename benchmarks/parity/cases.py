"""The prompts that are compared."""

import io
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from hybridlm.inputs import Tokenizer

# Longer than two chunks of the scan in any tokenizer, so that a state is carried across chunks.
PLAIN_TEXT = (
    "The ferry to the island leaves at 7:45 on weekdays and at 9:10 on Sundays. A return ticket costs $18.50, and "
    "children under six travel free. In winter the crossing takes about fifty minutes, because the boat keeps close to "
    "the northern shore, where the water is calmer. Bicycles are carried on the lower deck, but cars are not: the "
    "island has only one road, and it ends at the lighthouse.\n\n"
    "The keeper's house is now a small museum. It holds the old lamp, a shelf of logbooks, and a model of the first "
    "ferry, which was built in 1912 and sank at its mooring during the storm of 1953. Visitors who climb the 117 steps "
    "can see both harbours. The last boat back leaves at dusk, and anyone who misses it must"
)
# Tokenizers part ways on combining marks, scripts without spaces, digits and runs of white space.
OTHER_SCRIPTS = (
    "हिन्दी विकिपीडिया में कई लेख हैं। 渡轮每天早上出发。 フェリーは朝に出ます。 Паром уходит утром. "
    "تغادر العبارة صباحًا. เรือออกตอนเช้า Cafe\u0301 or café? 🛳️  12345.678\n\n\tIT'S  done"
)
_QUESTION = (
    "Describe this picture in one sentence. Then say which colours it has, where the darkest part lies, and whether "
    "the stripes run from left to right or from top to bottom."
)
_CHAT = (
    ("system", "You answer questions about a ferry, briefly."),
    ("user", "When does the first boat leave on Sundays?"),
    ("assistant", "At ten past nine."),
    ("user", "Can I bring a bicycle, and what does a return ticket cost?"),
)
_RANDOM_TOKENS = 150


class Case(NamedTuple):
    name: str
    prompt: str | list[dict[str, Any]] | list[int]
    """A text, a conversation or token ids."""
    image: bytes | None = None
    """A PNG file, for the one placeholder or image part of `prompt`."""


def choose_cases(
    tokenizer: Tokenizer | None, vocab_size: int, image_token_id: int | None, text: str
) -> tuple[list[Case], dict[str, str]]:
    """The cases that a model can take, with one of text alone first, and the reason for each that it cannot."""
    if tokenizer is None:
        ids = np.random.default_rng(0).integers(vocab_size, size=_RANDOM_TOKENS).tolist()
        left_out = dict.fromkeys(("text", "other scripts", "chat", "image"), "the model has no tokenizer")
        return [Case("random ids", [token for token in ids if token != image_token_id])], left_out
    cases, left_out = [Case("text", text), Case("other scripts", OTHER_SCRIPTS)], {}
    if tokenizer.chat_template:
        messages = [{"role": role, "content": content} for role, content in _CHAT]
        # Some templates refuse a system message, and one that has no word for the role may drop it.
        cases.append(Case("chat", messages if "system" in str(tokenizer.chat_template) else messages[1:]))
    else:
        left_out["chat"] = "the model has no chat template"
    if image_token_id is None:
        left_out["image"] = "the engine takes no images for this model"
    elif tokenizer.chat_template:
        parts = [{"type": "image"}, {"type": "text", "text": _QUESTION}]
        cases.append(Case("image", [{"role": "user", "content": parts}], _picture()))
    else:
        cases.append(Case("image", f"A picture: {tokenizer.decode([image_token_id])} {_QUESTION}", _picture()))
    return cases, left_out


def _picture() -> bytes:
    """Not square and not whole patches, with three unlike channels, so that a wrong scaling or order shows."""
    rows, columns = np.mgrid[:230, :330]
    channels = [rows, 127 + 120 * np.sin(columns / 9), np.hypot(rows - 60, columns - 250) % 256]
    file = io.BytesIO()
    Image.fromarray(np.stack(channels, axis=-1).astype(np.uint8)).save(file, "PNG")
    return file.getvalue()
