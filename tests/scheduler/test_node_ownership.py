"""Each field of a cache node is assigned in one module, the one that declares it."""

import ast
from pathlib import Path

import numpy as np
import pytest

import hybridlm
from hybridlm.cache import Node
from hybridlm.cache.host_tier import HostCopy
from hybridlm.cache.label import Label
from hybridlm.cache.radix_tree import TreeNode

NO_TOKENS = np.empty(0, np.int64)
# A subclass comes before its base, so that the base keeps its own fields.
PARTS = (Node(None, NO_TOKENS), TreeNode(None, NO_TOKENS), HostCopy(), Label())
OWNERS = {field: type(part).__module__ for part in PARTS for field in vars(part)}
NOT_NODES = {"seat", "sequence"}
"""These have `tokens` or `pages` of their own. Anything else that is given a field of such a name counts as a node."""


def foreign_fields(module, source):
    """The fields of other owners that the source assigns to or deletes, whole or by index."""
    found = set()
    for statement in ast.parse(source).body:
        is_part = getattr(statement, "name", None) in {type(part).__name__ for part in PARTS}
        not_nodes = NOT_NODES if is_part else {"self", *NOT_NODES}
        for target in ast.walk(statement):
            if isinstance(getattr(target, "ctx", None), ast.Store | ast.Del):
                while isinstance(target, ast.Subscript):
                    target = target.value
                if isinstance(target, ast.Attribute) and ast.unparse(target.value).split(".")[-1] not in not_nodes:
                    found.add(target.attr)
    return {field for field in found if OWNERS.get(field, module) != module}


def test_no_module_assigns_to_a_field_of_another():
    root = Path(hybridlm.__file__).parents[1]
    found = {}
    for path in root.glob("hybridlm/**/*.py"):
        module, source = ".".join(path.relative_to(root).with_suffix("").parts), path.read_text()
        if any(package in module + source for package in ("hybridlm.cache", "hybridlm.scheduler")):
            found[module] = foreign_fields(module, source)
    assert {"hybridlm.scheduler.prefill", *OWNERS.values()} <= set(found)
    assert {module: fields for module, fields in found.items() if fields} == {}


@pytest.mark.parametrize(
    ("source", "field"),
    [
        ("seat.node.written = True", "written"),
        ("boundary.reservations -= 1", "reservations"),
        ("count, nodes[0].label.marked = 0, True", "marked"),
        ("del node.children[3]", "children"),
        ("class Node:\n  def split(self):\n    self.host.state = None", "state"),
        ("class Node:\n  def split(self):\n    self.end = 0", "end"),
    ],
)
def test_a_second_writer_is_found(source, field):
    assert foreign_fields("hybridlm.scheduler.prefill", source) == {field}
