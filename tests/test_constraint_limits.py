"""The work that one constraint can cause."""

import cProfile
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from hybridlm import StructuredOutputsParams
from hybridlm.engine.constraints import grammar_trial
from hybridlm.engine.constraints.matching import Constraint, ConstraintError, GrammarCompiler
from hybridlm.engine.constraints.regex_guards import check_optional_runs
from hybridlm.engine.constraints.schema_guards import guard
from hybridlm.inputs.budget import Budget, Cancelled
from tests.inputs.support import demo_tokenizer
from tests.vision_model import END_OF_TEXT, VOCAB_SIZE

SLOW_REGEX = StructuredOutputsParams(regex="(?i)" + r"[\s\S]" * 2000)
SLOW_SCHEMA = StructuredOutputsParams(json={"patternProperties": {f"^p{n}_": {"type": "null"} for n in range(3000)}})
QUICK = StructuredOutputsParams(regex="a+")


@pytest.fixture
def compiler():
    return GrammarCompiler(demo_tokenizer(), VOCAB_SIZE, frozenset([END_OF_TEXT]))


def trial_processes():
    children = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    return {child for child in children if "run_trials" in "".join(child.cmdline())}


@pytest.mark.parametrize("params", [SLOW_REGEX, SLOW_SCHEMA], ids=["regex", "schema"])
def test_a_slow_constraint_is_refused_and_not_tried_again(compiler, monkeypatch, params):
    monkeypatch.setattr(grammar_trial, "MAX_COMPILE_SECONDS", 0.1)
    with pytest.raises(ValueError, match=r"too complex: compiling it takes over the limit of 0\.1 s"):
        compiler.compile(params)
    monkeypatch.setattr(grammar_trial.GrammarTrials, "tried_source", lambda *_: pytest.fail("it was tried again"))
    with pytest.raises(ValueError, match="too complex"):
        compiler.compile(params)


def test_a_compilation_holds_up_no_other_and_ends_when_it_is_cancelled(compiler, monkeypatch):
    monkeypatch.setattr(grammar_trial, "MAX_COMPILE_SECONDS", 600)
    others, under_way = trial_processes(), threading.Event()

    class Watched(Budget):
        def spend(self, seconds=0.0):
            if trial_processes() - others:
                under_way.set()
            super().spend(seconds)

    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(compiler.compile, SLOW_REGEX, budget := Watched())
        assert under_way.wait(120)
        (child,) = trial_processes() - others
        assert not compiler.compile(QUICK).start.is_error()
        assert child.is_running()
        budget.cancel()
        assert isinstance(slow.exception(), Cancelled)
    assert not child.is_running()


def test_one_child_serves_many_constraints_and_is_replaced_if_it_dies(compiler):
    others = trial_processes()
    for text in "abc":
        compiler.compile(StructuredOutputsParams(choice=[text]))
    (child,) = trial_processes() - others
    child.kill()
    child.wait()
    assert not compiler.compile(QUICK).start.is_error()


@pytest.mark.parametrize(
    "part", ["a?", "[[a-z]&&[^x]]*?", "(a|b|)", r"\p{L}{0,2}", "(?:a?){2}", "(?x)a? #b\n", r"\x41?"]
)
def test_a_long_run_of_optional_parts_is_refused_wherever_an_answer_would_meet_it(compiler, part):
    pattern = "x{300}" + part * 3000
    for form in ({"regex": pattern}, {"json": {"pattern": pattern}}, {"json": {"patternProperties": {pattern: {}}}}):
        with pytest.raises(ValueError, match="over 2,000 optional parts in a row"):
            compiler.compile(StructuredOutputsParams(**form))


def test_optional_parts_count_only_in_runs():
    check_optional_runs(["ab?" * 3000, "|".join(["colou?rs?"] * 3000), r"\?[?*]" * 3000, "(a?b)" * 3000, "a?" * 1900])
    with pytest.raises(ValueError, match="shorter runs"):
        check_optional_runs(["|".join(["a?" * 1000] * 5)])


def catalog_schema(categories):
    """With a field for every tenth category."""
    names = [f"Home > Kitchen > Item {number}" for number in range(categories)]
    fields = {name: {"type": "string", "maxLength": 80, "description": name} for name in names[::10]}
    return {"properties": fields | {"category": {"enum": names}}, "required": [*fields, "category"]}


def test_a_large_schema_and_a_long_list_of_choices_are_within_the_limits_on_size(compiler, monkeypatch):
    monkeypatch.setattr(grammar_trial, "MAX_COMPILE_SECONDS", 600)
    schema = catalog_schema(5000)
    for form in ({"json": schema}, {"choice": schema["properties"]["category"]["enum"]}):
        assert Constraint(compiler.compile(StructuredOutputsParams(**form)), frozenset(), 0).allowed_tokens().any()


def test_the_work_of_guarding_a_schema_grows_no_faster_than_the_schema():
    def calls(categories):
        schema = catalog_schema(categories)
        with cProfile.Profile() as profile:
            guard(schema)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(5000) <= 10.5 * calls(500)


@pytest.mark.parametrize(("seconds", "masks"), [(0.04, 100), (0.35, 4)])
def test_the_answers_of_a_request_share_a_limit_on_the_time_of_their_masks(compiler, monkeypatch, seconds, masks):
    def count_masks():
        grammar = compiler.compile(QUICK)
        for count in range(100):
            try:
                Constraint(grammar, frozenset(), 0).allowed_tokens()
            except ConstraintError as error:
                assert "0.05 s a token" in str(error)
                return count
        return 100

    monkeypatch.setattr("time.thread_time", itertools.count(0, seconds).__next__)
    assert [count_masks(), count_masks()] == [masks, masks]
