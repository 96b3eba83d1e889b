"""Keywords that llguidance lacks, as Zod and Pydantic write them."""

# ruff: noqa: F811  (the fixtures are imported)

import enum
import ipaddress
import json
import random
from datetime import date
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from hybridlm import StructuredOutputsParams
from hybridlm.engine.constraints.matching import Constraint
from tests.inputs.support import demo_tokenizer
from tests.test_schema_guards import accepts, compiler, string  # noqa: F401
from tests.vision_model import END_OF_TEXT

NUMBER = {"type": "number"}
A, B = ({"type": "object", "properties": {name: NUMBER}, "required": [name]} for name in "ab")
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
ZOD_DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
ZOD_TIME = r"^(?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d+)?)?$"
PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"


def record(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": NUMBER}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "object", "propertyNames": {"type": "string"}}, {"any": [1]}, []),
        (record({"type": "string", "enum": ["a", "b"]}), {"b": 1}, {"c": 1}),
        (record({"type": "string", "enum": ["a", "b"]}) | {"required": ["a", "b"]}, {"a": 1, "b": 2}, {"a": 1}),
        (record({"const": "a"}), {"a": 1}, {"a": "x"}),
        (record({"type": "string", "minLength": 2, "maxLength": 3}), {"éé": 1}, {"abcd": 1}),
        (record(string("^x_")), {"x_a": 1}, {"ax_": 1}),
        (record(string('^[^"]+$')), {"a": 1}, {'"': 1}),
        (record({"anyOf": [{"const": "a"}, string("^b+$"), string("c$")]}), {"a": 1, "bb": 2, "xc": 3}, {"bx": 1}),
        (record(False), {}, {"a": 1}),
        ({"properties": {"propertyNames": {"not": {}}}}, {"a": 1}, {"propertyNames": 1}),
        ({"items": {"anyOf": [{"not": {}}, {"type": "string"}]}}, ["a"], [1]),
        ({"not": {"type": "null"}}, 1, None),
        ({"not": {"required": ["a"]}}, {"b": 1}, {"a": 1}),
        ({"type": "array", "uniqueItems": False}, [1, 1], {}),
        ({"uniqueItems": True, "maxItems": 1}, [1], [1, 1]),
        ({"uniqueItems": True, "items": {"enum": ["a", "b", "a"]}}, ["b", "a"], ["a", "a"]),
        ({"type": "string", "uniqueItems": True, "propertyNames": {"not": A}}, "aa", 1),
        ({"contains": {}, "maxContains": 1}, [1], []),
        ({"type": "array", "contains": A, "minContains": 0}, [], 1),
        ({"type": "null", "if": A, "minContains": 3, "dependentRequired": {}, "not": False}, None, 1),
        ({"type": "null", "then": A, "$schema": "http://json-schema.org/schema#", "$dynamicAnchor": "a"}, None, 1),
        ({"dependentRequired": {"not": ["b"]}}, {"b": 1, "not": 1}, {"not": 1}),
        ({"dependentSchemas": {"a": B}}, {"c": 1}, {"a": 1}),
        ({"allOf": [A, B], "unevaluatedProperties": False}, {"a": 1, "b": 2}, {"a": 1, "b": 2, "c": 3}),
        ({"allOf": [{"propertyNames": {"const": "a"}}], "unevaluatedProperties": False}, {}, {"a": 1}),
        ({"prefixItems": [NUMBER], "unevaluatedItems": False}, [1], [1, 2]),
        (string("^[cC][0-9a-z]{6,}$") | {"format": "cuid"}, "c123456", "d123456"),
        ({"type": "string", "format": "ends_with", "allOf": [{"pattern": "^a.*"}, {"pattern": ".*b$"}]}, "ab", "a"),
        (string(ZOD_EMAIL) | {"format": "email"}, "a.b@c.de", "a..b@c.de"),
        (string(ZOD_EMAIL), "a@c.de", ".a@c.de"),
        (string(ZOD_DURATION) | {"format": "duration"}, "P1DT2H", "P1DT"),
        (string(ZOD_TIME) | {"format": "time"}, "10:30", "24:00"),
        (string(PYDANTIC_DECIMAL), "-123.45", "-."),
        (string(r"^(?=.*\d)(?=.*[A-Z]).{3}$"), "1aB", "1ab"),
    ],
    ids=lambda value: json.dumps(value)[:40],
)
def test_a_restated_keyword_lets_a_valid_answer_through_and_no_invalid_one(accepts, schema, valid, invalid):
    validator = jsonschema.Draft202012Validator(schema)
    assert [validator.is_valid(value) for value in (valid, invalid)] == [True, False]
    texts = [json.dumps(value, separators=(",", ":"), ensure_ascii=False) for value in (valid, invalid)]
    assert [accepts(schema, text) for text in texts] == [True, False]


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"


def random_answer(grammar, rng):
    constraint, tokens = Constraint(grammar, frozenset([END_OF_TEXT]), 0), []
    closers = demo_tokenizer().convert_tokens_to_ids(['"', "}"])
    while not constraint.complete:
        allowed = np.flatnonzero(np.unpackbits(constraint.allowed_tokens().view(np.uint8), bitorder="little")).tolist()
        token = rng.choice([token for token in closers if token in allowed and rng.random() < 0.3] or allowed)
        if constraint.ends_with(token):
            break
        tokens.append(token)
    return demo_tokenizer().decode(tokens)


@pytest.mark.parametrize(
    "kind",
    [
        *(pydantic.UUID1, pydantic.UUID3, pydantic.UUID4, pydantic.UUID5, pydantic.SecretStr, pydantic.Base64Bytes),
        *(pydantic.Base64UrlBytes, pydantic.IPvAnyAddress, pydantic.IPvAnyInterface, pydantic.IPvAnyNetwork),
        *(ipaddress.IPv4Network, ipaddress.IPv6Network, Path, bytes, set[Colour], frozenset[bool]),
        *(dict[key, bool] for key in (Colour, pydantic.UUID4, Path, Literal["a", "b"], pydantic.constr(max_length=2))),
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    ],
    ids=lambda kind: str(kind)[:50],
)
def test_pydantic_reads_every_answer_to_its_own_schema(compiler, kind):
    adapter, rng = pydantic.TypeAdapter(kind), random.Random(0)
    grammar = compiler.compile(StructuredOutputsParams(json=adapter.json_schema()))
    answers = {random_answer(grammar, rng) for _ in range(8)}
    assert len(answers) > 1
    for answer in answers:
        adapter.validate_json(answer)
        jsonschema.validate(json.loads(answer), adapter.json_schema())


def test_fractions_and_dates_as_keys(accepts):
    schema = pydantic.TypeAdapter(Fraction).json_schema()
    assert [accepts(schema, text) for text in ('"-2/3"', '"2/0"')] == [True, False]
    schema = pydantic.TypeAdapter(dict[date, int]).json_schema()
    assert [accepts(schema, f'{{"2024-{month}-01":1}}') for month in (12, 13)] == [True, False]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"uniqueItems": True, "items": {"enum": list(range(6))}}, "uniqueItems"),
        (record({"enum": [1, 2]}), "propertyNames"),
        (record({"$ref": "#/propertyNames"}), "propertyNames"),
        (record({"pattern": "a", "maxLength": 3}), "propertyNames"),
        ({"anyOf": [A, B], "unevaluatedProperties": False}, "unevaluatedProperties"),
        ({"if": A, "then": B}, '"if"'),
        (string("^(?=a)a|b"), "look-around"),
        (
            {"$defs": {"names": {"const": "a" * 100_000}}, "anyOf": [record({"$ref": "#/$defs/names"})] * 50},
            "takes over 4,194,304 characters",
        ),
    ],
    ids=range(8),
)
def test_what_cannot_be_restated_is_refused_by_name(accepts, schema, cause):
    with pytest.raises(ValueError, match=cause):
        accepts(schema, "{}")
