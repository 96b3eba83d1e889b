"""Seeded product listings and questions about them."""

import string
import zlib
from dataclasses import dataclass
from random import Random

from scripts.demo_model import catalog
from scripts.demo_model.catalog import ATTRIBUTES, BRAND, PRODUCT, Attribute


@dataclass(frozen=True)
class Listing:
    text: str
    """Ends in a newline."""
    facts: dict[str, str]

    def answer(self, attribute: Attribute) -> str:
        return self.facts.get(attribute.name, catalog.UNKNOWN)


def make_listing(rng: Random, size: int, *, held_out: bool) -> Listing:
    """A listing that states `size` attributes.

    A hash of the facts decides the split, so training never sees a held-out set of facts, in any order or wording.
    """
    while True:
        chosen = rng.sample(ATTRIBUTES, size)
        if PRODUCT not in chosen and rng.random() < 0.6:
            chosen[0] = PRODUCT
        facts = {attribute.name: rng.choice(attribute.values) for attribute in chosen}
        if (zlib.crc32(repr(sorted(facts.items())).encode()) % 10 == 0) == held_out:
            return Listing(_write(rng, chosen, facts, noisy=not held_out and rng.random() < 0.25), facts)


def _write(rng: Random, chosen: list[Attribute], facts: dict[str, str], *, noisy: bool) -> str:
    title = []
    if PRODUCT in chosen and BRAND in chosen and rng.random() < 0.5:
        title = [f"{facts[BRAND.name]} {facts[PRODUCT.name]}"]
        chosen = [attribute for attribute in chosen if attribute not in (PRODUCT, BRAND)]
    labelled = catalog.LABELLED[0] if rng.random() < 0.5 else rng.choice(catalog.LABELLED)
    prose_share = rng.choice((0.0, 0.0, 0.5, 1.0))
    lines = [
        attribute.sentence.format(facts[attribute.name])
        if rng.random() < prose_share
        else labelled.format(name=attribute.name, Name=attribute.name.capitalize(), value=facts[attribute.name])
        for attribute in chosen
    ]
    extras = rng.sample(catalog.SALES_TALK, rng.randint(0, (len(facts) + 1) // 4))
    if noisy:
        extras.append(f"{rng.choice(catalog.OTHER_TOPICS).capitalize()}: {gibberish(rng, 1)}")
        extras.append(gibberish(rng, rng.randint(1, 4)))
        if len(facts) > 12 and rng.random() < 0.1:
            extras += rng.choices(catalog.SALES_TALK, k=rng.randint(10, 40))
    for extra in extras:
        lines.insert(rng.randint(0, len(lines)), extra)
    layout = rng.random()
    if layout < 0.25:
        lines = [" ".join(line if line.endswith(".") else f"{line}." for line in lines)]
    elif layout < 0.35:
        lines = [rng.choice((", ", "; ")).join(line.removesuffix(".") for line in lines)]
    return "\n".join(title + lines) + "\n"


def gibberish(rng: Random, words: int) -> str:
    """Stands in for words outside the catalog, which the tokenizer splits into the same short pieces."""
    letters = string.ascii_lowercase + "aeiouetnrs" * 2
    text = " ".join("".join(rng.choices(letters, k=rng.randint(2, 6))) for _ in range(words))
    return text.capitalize() if rng.random() < 0.3 else text


def usual_question(topic: str) -> str:
    return f"What is the {topic}?"


def make_question(rng: Random, attribute: Attribute) -> str:
    """Asks for `attribute` in one of the known wordings."""
    draw = rng.random()
    if draw < 0.5:
        return usual_question(attribute.name)
    return attribute.question if draw < 0.75 else rng.choice(catalog.QUESTIONS).format(attribute.name)


def plain_form(question: str) -> str:
    """What follows the listing in a plain completion."""
    return f"Question: {question}\nAnswer:"
