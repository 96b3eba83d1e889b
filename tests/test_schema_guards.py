"""Schemas on which llguidance by itself crashes, or accepts an invalid answer."""

import json

import jsonschema
import pytest

from hybridlm import StructuredOutputsParams
from hybridlm.engine.constraints.matching import GrammarCompiler
from tests.inputs.support import demo_tokenizer, ids_of
from tests.vision_model import END_OF_TEXT, VOCAB_SIZE


@pytest.fixture(scope="module")
def compiler():
    return GrammarCompiler(demo_tokenizer(), VOCAB_SIZE, frozenset([END_OF_TEXT]))


@pytest.fixture(scope="module")
def accepts(compiler):
    def check(schema, text):
        matcher = compiler.compile(StructuredOutputsParams(json=schema)).start.deep_copy()
        return matcher.consume_tokens(ids_of(text)) and matcher.is_accepting()

    return check


def string(pattern):
    return {"type": "string", "pattern": pattern}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"properties": {"a": {"type": "integer"}}}, r'{"a":1,"b":"ö\n\""}', r'{"a":1,"\u0061":"x"}'),
        (string('^[^"]+$'), r'"a\\b\n"', r'"a\"b"'),
        (string(r"^[^-\\]+\[$"), r'"a\"b["', r'"a\\b["'),
        (string(r"^[^-a]$"), '"B"', '"-"'),
        ({"properties": {"enum": string('^[^"]$')}}, '{"enum":"a"}', r'{"enum":"\""}'),
        ({"const": {"pattern": "[^a]"}}, '{"pattern":"[^a]"}', "{}"),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, "0.001", "0"),
        ({"type": "number", "exclusiveMinimum": 10, "exclusiveMaximum": 10.5}, "10.25", "10"),
        ({"type": "number", "minimum": -0.001, "exclusiveMaximum": 0}, "-0.001", "-0"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, "-123456789012", str(2**63)),
    ],
)
def test_an_invalid_answer_is_kept_out_and_a_valid_one_is_not(accepts, schema, valid, invalid):
    validator = jsonschema.Draft202012Validator(schema)
    assert [validator.is_valid(json.loads(text)) for text in (valid, invalid)] == [True, False]
    assert [accepts(schema, text) for text in (valid, invalid)] == [True, False]


def chain(length):
    links = {str(index): {"properties": {"a": {"$ref": f"#/$defs/{index + 1}"}}} for index in range(length)}
    return {"$ref": "#/$defs/0", "$defs": {**links, str(length): {"type": "null"}}}


def test_a_chain_of_references_is_refused_before_it_overflows_the_stack(accepts):
    assert accepts(chain(160), '{"a":{}}')
    with pytest.raises(ValueError, match="too large: it has 3001 references"):
        accepts(chain(3000), "{}")


def test_a_constant_that_a_double_cannot_hold_is_refused(accepts):
    with pytest.raises(ValueError, match="1234567890123456789 is beyond"):
        accepts({"items": {"enum": [1, 1234567890123456789]}}, "[]")
