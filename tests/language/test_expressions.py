import itertools
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.errors import LimitError, RuleError
from engine.language.expressions.compiler import compile_expression, compile_template
from engine.language.expressions.frame import Frame
from engine.language.expressions.functions import FUNCTIONS
from engine.language.expressions.parser import Source
from engine.language.expressions.unknowns import UNKNOWN, Size
from engine.language.expressions.vocabulary import Entry, Vocabulary

WORDS = Vocabulary({"a": Entry("number"), "b": Entry("number"), "xs": Entry("list[number]")}, FUNCTIONS)


class Names(dict):
    lookup = dict.__getitem__


def evaluate(text, lets=None, **names):
    return compile_expression(Source.loose(text), WORDS, lets or {})(Frame(Names(names)))


def written(template, *parts):
    return st.tuples(*parts).map(lambda values: template.format(*values))


def one_of(text):
    return st.sampled_from(text.split())


def expressions(depth):
    """Numbers, lists and tests. Each loop rebinds `a`, so that scoping is tested too."""
    if depth == 0:
        return one_of("a b 0 1 2 7 2.5"), st.sampled_from(["xs", "[]", "[a, b]"]), one_of("True False")
    number, items, test = expressions(depth - 1)
    numbers = [
        written("({} {} {})", number, one_of("+ - * / // %"), number),
        written("({} if {} else {})", number, test, number),
        written("({} {} {})", number, one_of("and or"), number),
        written("{}({})", one_of("len sum min max"), items),
        written("{}({})", one_of("abs int -"), number),
        written("{}[{}]", items, one_of("0 -1 1")),
    ]
    lists = [
        written("[{} for a in {} if {}]", number, items, test),
        written("({} + {}[1:])", items, items),
        written("sorted({})", items),
    ]
    tests = [
        written("({} {} {})", number, one_of("< <= > >= == !="), number),
        written("({} < {} <= {})", number, number, number),
        written("({} {} {})", number, st.sampled_from(["in", "not in"]), items),
        written("({} {} {})", test, one_of("and or"), test),
        written("(not {})", test),
        written("({} == {})", items, items),
        written("{}({} for a in {})", one_of("any all"), test, items),
    ]
    return st.one_of(number, *numbers), st.one_of(items, *lists), st.one_of(test, *tests)


EXPRESSIONS, SMALL = st.one_of(*expressions(3)), st.integers(-4, 9)


def outcome(run):
    try:
        return run()
    except (ArithmeticError, LookupError, ValueError, TypeError) as error:
        return type(error)


@settings(max_examples=1500, deadline=None, derandomize=True)
@given(EXPRESSIONS, SMALL, SMALL, st.lists(SMALL, max_size=4))
def test_agrees_with_python(text, a, b, xs):
    assert outcome(lambda: evaluate(text, a=a, b=b, xs=xs)) == outcome(lambda: eval(text, {"a": a, "b": b, "xs": xs}))


@settings(max_examples=600, deadline=None, derandomize=True)
@given(expressions(2)[2], SMALL, st.integers(1, 4), SMALL)
def test_a_definite_answer_about_a_range_holds_for_every_size_in_it(text, low, width, b):
    answer = outcome(lambda: evaluate(text, a=Size(low, low + width, low), b=b, xs=[1, 3]))
    for a in range(low, low + width + 1) if isinstance(answer, bool) else ():
        real = outcome(lambda a=a: eval(text, {"a": a, "b": b, "xs": [1, 3]}))
        assert real is answer or isinstance(real, type)


@pytest.mark.parametrize(
    ("text", "answer"),
    [("a > 9", True), ("a > 64", False), ("a > 20", UNKNOWN), ("a * 2 >= 32", True), ("a > 20 and False", False),
     ("a > 20 or True", True), ("any(x > 20 for x in [1, a])", UNKNOWN), ("static([1, a])", False)],
)  # fmt: skip
def test_dynamic_sizes_give_true_false_or_unknown(text, answer):
    assert evaluate(text, a=Size(16, 64, 16)) is answer


def test_a_let_is_not_touched_by_the_loop_that_uses_it():
    lets = {"total": compile_expression(Source.loose("sum(x for x in xs) + a"), WORDS, {})}
    assert evaluate("[x + total + a for x in xs for a in [100]]", lets, a=1, xs=[1, 2]) == [105, 106]


def test_a_reason_survives_a_field_that_fails():
    reason = compile_template(Source.loose("{{a}} is {a}, first {xs[0]}"), WORDS, {})
    assert reason(Frame(Names(a=3, xs=[]))) == "{a} is 3, first {xs[0]}"


@pytest.mark.parametrize(
    "text",
    ["__import__('os')", "open('x')", "a.__class__", "xs.append(1)", "lambda: 1", "(c := 1)", "f'{a}'", "{1: 2}",
     "max(*xs)", "b'x'", "a is 1", "a & b", "1) + (2) if (", "[x async for x in xs]"],
)  # fmt: skip
def test_what_is_outside_the_language_fails_at_load(text):
    with pytest.raises(RuleError):
        compile_expression(Source.loose(text), WORDS, {})


@pytest.mark.parametrize(
    "text",
    ["9 ** 9 ** 9", "[0] * 10 ** 9", "'x' * 10 ** 9", "range(10 ** 12)", "prod(range(1, 9999))", "-" * 500 + "1",
     "1+" * 3000 + "1", "any(False for x in range(9999) for y in range(9999))", "[[[[xs] * 99] * 99] * 99] * 99 == []"],
)  # fmt: skip
def test_costly_expressions_are_stopped(text):
    with pytest.raises(LimitError):
        evaluate(text, xs=[1, 2])


TOKENS = st.sampled_from(
    [*"()[]{}.,:'\"\\#\n\0=*é1a", " for ", " in ", " if ", " else ", "xs", "any", "not ", "lambda ", "\ud800"]
)


@settings(max_examples=2000, deadline=None, derandomize=True)
@given(st.one_of(st.text(max_size=30), st.lists(TOKENS, max_size=14).map("".join)))
def test_only_our_own_error_comes_out_of_the_parser(text):
    for compile_text in (compile_expression, compile_template):
        try:
            assert callable(compile_text(Source.loose(text), WORDS, {}))
        except RuleError as error:
            assert error.where.column >= 1


def test_arithmetic_on_ranges_covers_every_result():
    for symbol, (x, y) in itertools.product("+-*", itertools.product(range(-2, 4), range(1, 5))):
        bounds = evaluate(f"a {symbol} b", a=Size(-2, 3, 0), b=Size(1, 4, 1))
        assert bounds.low <= {"+": operator.add, "-": operator.sub, "*": operator.mul}[symbol](x, y) <= bounds.high
