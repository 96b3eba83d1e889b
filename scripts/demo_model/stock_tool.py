"""The one tool that the model calls."""

import json
from random import Random
from typing import Any

from scripts.demo_model import catalog
from scripts.demo_model.listings import Listing, gibberish

NAME = "check_stock"
PARAMETER = "product"


def schema(description: str = "Check whether a product is in stock.") -> dict[str, Any]:
    parameters = {"type": "object", "properties": {PARAMETER: {"type": "string"}}, "required": [PARAMETER]}
    return {"type": "function", "function": {"name": NAME, "description": description, "parameters": parameters}}


def varied_schema(rng: Random) -> dict[str, Any]:
    """The schema as a gateway might pass it on: keys in any order, with or without optional ones."""
    tool = schema() if rng.random() < 0.6 else schema(gibberish(rng, rng.randint(1, 5)))
    function = tool["function"]
    if rng.random() < 0.2:
        function["strict"] = rng.choice((True, False, None))
    if rng.random() < 0.2:
        function["parameters"]["additionalProperties"] = False
    if rng.random() < 0.2:
        function["parameters"]["properties"][PARAMETER]["description"] = "The name of the product."
    if rng.random() < 0.1:
        del function["description"]
    if rng.random() < 0.1:
        tool = function
    return tool if rng.random() < 0.4 else _shuffled(rng, tool)


def _shuffled(rng: Random, value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _shuffled(rng, value[key]) for key in rng.sample(list(value), len(value))}


def varied_json(rng: Random) -> str:
    """`varied_schema` as text, spaced in one of the ways that JSON writers do."""
    tool, draw = varied_schema(rng), rng.random()
    if draw < 0.1:
        return json.dumps(tool, indent=2)
    return json.dumps(tool, separators=(",", ":")) if draw < 0.45 else json.dumps(tool)


def make_stock_question(rng: Random, listing: Listing | None) -> tuple[str, str]:
    """A question that needs the tool, and the product that it is about."""
    listed = listing.facts.get(catalog.PRODUCT.name) if listing else None
    product = listed or rng.choice(catalog.PRODUCT.values)
    subject = rng.choice(("it", "this")) if listed and rng.random() < 0.5 else f"the {product}"
    return rng.choice(catalog.STOCK_QUESTIONS).format(subject), product


def make_result(rng: Random) -> tuple[str, str]:
    """What the tool returns, and the reply that it calls for."""
    if rng.random() < 0.5:
        return rng.choice(catalog.IN_STOCK_RESULTS), catalog.IN_STOCK_REPLY
    return rng.choice(catalog.SOLD_OUT_RESULTS), catalog.SOLD_OUT_REPLY


def call_text(product: str) -> str:
    return (
        f"<tool_call>\n<function={NAME}>\n<parameter={PARAMETER}>\n{product}\n</parameter>\n</function>\n</tool_call>"
    )
