"""The held-out listings that the demo and the tests use. They are drawn without consulting the model."""

import json
from pathlib import Path
from random import Random
from typing import Any

from scripts.demo_model import stock_tool
from scripts.demo_model.catalog import ATTRIBUTES, PRODUCT
from scripts.demo_model.listings import make_listing, plain_form, usual_question

# "What is the care?" is answered too, but reads badly in a demo.
_ASKED_IN_OTHER_WORDS = ("room", "season", "shipping", "care")


def write_example(path: Path, tokenizer: Any, rng: Random) -> None:
    """The first full listing of 150 to 300 tokens with a line for each fact, and a question for each attribute."""
    while True:
        listing = make_listing(rng, len(ATTRIBUTES), held_out=True)
        if 150 <= len(tokenizer.encode(listing.text)) <= 300 and listing.text.count("\n") >= len(ATTRIBUTES):
            break
    questions = [a.question if a.name in _ASKED_IN_OTHER_WORDS else usual_question(a.name) for a in ATTRIBUTES]
    example = {
        "listing": listing.text,
        "questions": [plain_form(question) for question in questions],
        "answers": [listing.answer(attribute) for attribute in ATTRIBUTES],
        "tool": stock_tool.schema(),
        "tool_question": f"Is the {listing.answer(PRODUCT)} in stock?",
    }
    path.write_text(json.dumps(example, indent=2) + "\n")


def write_held_out(path: Path, rng: Random) -> None:
    """25 listings of 8 attributes or more, one a line, with 8 questions each about any attribute."""
    lines = []
    for _ in range(25):
        listing = make_listing(rng, rng.randint(8, len(ATTRIBUTES)), held_out=True)
        asked = rng.sample(ATTRIBUTES, 8)
        entry = {
            "listing": listing.text,
            "questions": [usual_question(attribute.name) for attribute in asked],
            "answers": [listing.answer(attribute) for attribute in asked],
        }
        lines.append(json.dumps(entry))
    path.write_text("[\n" + ",\n".join(lines) + "\n]\n")
