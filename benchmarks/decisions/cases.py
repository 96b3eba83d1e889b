"""Seeded listings, with questions whose answers are known by construction."""

from random import Random
from typing import NamedTuple

from hybridlm.engine import Option, Question
from scripts.demo_model.catalog import ATTRIBUTES, PRODUCT, Attribute

_ATTRIBUTES = [each for each in ATTRIBUTES if each.name in ("color", "material", "origin", "price", "shape", "style")]
_DEPARTMENTS = {
    "furniture": ("chair", "table", "desk", "shelf"),
    "kitchen and dining": ("kettle", "mug"),
    "clothing": ("jacket",),
    "home decoration": ("vase", "mirror", "rug"),
}
_GIFTS = (("tea", "tea towel"), ("key", "key ring"), ("book", "book of recipes"), ("candle", "candle holder"))
_TEAMS = ("Alpha", "Bravo", "Delta")
_REVIEWS = {
    "negative": ("Awful, I want my money back.", "It broke on the first day.", "I hate it.", "A waste of money."),
    "neutral": ("It is okay, nothing special.", "Neither good nor bad.", "About average.", "So-so."),
    "positive": ("I love it!", "The best thing I ever bought.", "Excellent in every way.", "Works perfectly."),
}


class Case(NamedTuple):
    kind: str
    question: Question
    truth: str | bool
    """The value of the right option."""


class Listing(NamedTuple):
    text: str
    cases: list[Case]


def make_listings(count: int, seed: int) -> list[Listing]:
    """Lines and sentences alternate. Twelve listings in a row have each department and level equally often."""
    rng = Random(seed)
    return [_listing(rng, number) for number in range(count)]


def _listing(rng: Random, number: int) -> Listing:
    department, level = list(_DEPARTMENTS)[number // 3 % 4], list(_REVIEWS)[number % 3]
    product, gifts = rng.choice(_DEPARTMENTS[department]), [gift for pair in rng.sample(_GIFTS, 2) for gift in pair]
    facts = {each: rng.choice(each.values) for each in rng.sample(_ATTRIBUTES, 3)}
    first, second, third = facts.items()
    gift, in_sentences = rng.choice(gifts), number % 2 == 1
    lines = [
        each.sentence.format(value) if in_sentences else f"{each.name.capitalize()}: {value}"
        for each, value in [(PRODUCT, product), *rng.sample(list(facts.items()), 3)]
    ]
    lines += [f"Gift: {gift}", f"Review: {rng.choice(_REVIEWS[level])}"]
    levels = tuple(map(Option, _REVIEWS))
    holds = number // 2 % 2 == 0
    cases = [
        _stated(rng, *first),
        _choice(rng, "prefix", "What is the gift?", list(map(Option, gifts)), gift),
        _choice(rng, "inferred", "Which department sells it?", list(map(Option, _DEPARTMENTS)), department),
        _described(rng, *second),
        Case("score", Question("score", None, ("How does the review sound?",), levels), level),
        _predicate(rng, "question", "Is the {} {}?", *third, holds=holds),
        _predicate(rng, "statement", "The {} is {}.", *second, holds=not holds),
    ]
    return Listing((" " if in_sentences else "\n").join(lines), cases)


def _others(rng: Random, attribute: Attribute, value: str, count: int) -> list[str]:
    return rng.sample([each for each in attribute.values if each != value], count)


def _choice(rng: Random, kind: str, instructions: str, options: list[Option], truth: str) -> Case:
    return Case(kind, Question("choice", None, (instructions,), tuple(rng.sample(options, len(options)))), truth)


def _stated(rng: Random, attribute: Attribute, value: str) -> Case:
    """The one kind that the demo model was trained to answer."""
    options = list(map(Option, [value, *_others(rng, attribute, value, 3)]))
    return _choice(rng, "stated", rng.choice([attribute.question, f"What is the {attribute.name}?"]), options, value)


def _described(rng: Random, attribute: Attribute, value: str) -> Case:
    """Only the descriptions tell the options apart."""
    teams, values = rng.sample(_TEAMS, 3), [value, *_others(rng, attribute, value, 2)]
    options = [Option(team, f"{attribute.name} is {each}") for team, each in zip(teams, values, strict=True)]
    return _choice(rng, "described", "Which team handles it?", options, teams[0])


def _predicate(rng: Random, kind: str, form: str, attribute: Attribute, value: str, *, holds: bool) -> Case:
    instructions = form.format(attribute.name, value if holds else _others(rng, attribute, value, 1)[0])
    return Case(kind, Question("predicate", None, (instructions,), (Option(True), Option(False))), holds)
