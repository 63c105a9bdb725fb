"""The functions of a condition on sizes and dims, and how a Python function is offered to rules."""

import pytest

from engine.errors import LimitError, RuleError
from engine.graph.facts.shape_functions import SHAPE_FUNCTIONS
from engine.language.expressions.compiler import compile_expression
from engine.language.expressions.frame import Frame
from engine.language.expressions.parser import Source
from engine.language.expressions.unknowns import UNKNOWN, Size
from engine.language.expressions.vocabulary import Entry, Vocabulary, by_name
from engine.language.patterns.matcher import Matched


def scaled(x, *, twice):
    """`x`, or twice
    that."""
    return x * (1 + twice)


def value_of(text):
    vocabulary = Vocabulary({"n": Entry("number")}, SHAPE_FUNCTIONS | by_name(scaled))
    return compile_expression(Source.loose(text), vocabulary, {})(Frame(Matched(None, {"n": Size(2, 9, 4)})))


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("[per_axis([3], 2), per_axis([3, 4], 2)]", [[3, 3], [3, 4]]),
        ("[dim_list(None, 2), dim_list(-1, 3), dim_list([0, -2], 3), dim_list([], 3)]", [[0, 1], [2], [0, 1], []]),
        ("[argmax([1, 5, 5]), argmax([1, n])]", [1, UNKNOWN]),
        ("[is_plain_fraction(1.5), is_plain_fraction(pi), is_plain_fraction(n)]", [True, False, UNKNOWN]),
    ],
)
def test_values(text, wanted):
    assert value_of(text) == wanted


@pytest.mark.parametrize("text", ["per_axis([1], 10 ** 12)", "dim_list(None, 10 ** 12)"])
def test_a_huge_list_is_refused_before_it_is_built(text):
    with pytest.raises(LimitError, match="steps"):
        value_of(text)


def test_a_keyword_only_parameter_is_given_by_name():
    function = by_name(scaled)["scaled"]
    assert (function.signature, function.doc) == ("scaled(x, twice=...)", "`x`, or twice that.")
    assert value_of("scaled(3, twice=True)") == 6
    with pytest.raises(RuleError, match=r"scaled\(x, twice=...\) takes no keyword 'twise'"):
        value_of("scaled(3, twise=True)")
