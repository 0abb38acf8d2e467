import contextvars
import re
import sys
import types
from pathlib import Path

import pytest

from sot_guards import (
    Argument,
    CachePolicy,
    Call,
    CrossCheckError,
    CustomCode,
    Equals,
    Is,
    Item,
    OpcodeExecutorCache,
    Translation,
    TypeIs,
)

X = Argument(0, "x")


def double(x, **ignored):
    return 2 * x


def fold(request):
    """A fake translator: it specialises on the first argument, and marks its results."""
    result = ("translated", request.target(request.args[0]))
    return Translation([Equals(X, request.args[0])], CustomCode(lambda: result, ()))


@pytest.fixture
def cache():
    return OpcodeExecutorCache(fold)


def counts(cache):
    return cache.translate_count, cache.hit_count


def test_a_second_call_hits(cache):
    fast = cache.dispatcher(double)
    assert [fast(2), fast(2)] == [("translated", 4)] * 2
    assert counts(cache) == (1, 1)


def test_a_table_belongs_to_its_code_object(cache):
    cache.dispatcher(double)(2)
    cache.dispatcher(types.FunctionType(double.__code__, {}))(2)
    assert counts(cache) == (1, 1)

    twin = types.FunctionType(double.__code__.replace(), {})
    assert twin.__code__ == double.__code__
    cache.dispatcher(twin)(2)
    assert counts(cache) == (2, 1)
    assert cache.table(double.__code__).name == "double"


def test_a_failing_guard_translates_again_and_keeps_both(cache):
    fast = cache.dispatcher(double)
    assert [fast(x)[1] for x in (1, 2, 1, 2)] == [2, 4, 2, 4]
    assert (*counts(cache), len(fast.table)) == (2, 2, 2)


def test_leaving_a_call_alone_is_cached_under_its_guards():
    cache = OpcodeExecutorCache(lambda request: Translation([TypeIs(X, type(request.args[0]))], None))
    fast = cache.dispatcher(double)
    assert [fast(1), fast(2), fast(x="a"), fast(x="b")] == [2, 4, "aa", "bb"]
    assert counts(cache) == (2, 2)


def test_an_uncacheable_translation_runs_once_whatever_its_guards():
    cache = OpcodeExecutorCache(lambda request: Translation([Is(X, None)], CustomCode(str, (X,)), cacheable=False))
    fast = cache.dispatcher(double)
    assert [fast(1), fast(1)] == ["1", "1"]
    assert (*counts(cache), len(fast.table)) == (2, 0, 0)


def test_finish_gives_the_first_result_after_the_entry_is_stored():
    cache = OpcodeExecutorCache(lambda request: Translation([], CustomCode(str, (X,)), lambda: len(request.table)))
    fast = cache.dispatcher(double)
    assert [fast(5), fast(5)] == [1, "5"]


@pytest.mark.parametrize("where", ["translator", "finish"])
def test_exceptions_pass_through_untouched(where):
    error = KeyError("mine")

    def fail(*args):
        raise error

    cache = OpcodeExecutorCache(fail if where == "translator" else lambda request: Translation([], None, fail))
    with pytest.raises(KeyError) as caught:
        cache.dispatcher(double)(1)
    assert caught.value is error
    assert error.__context__ is None


def test_a_hit_runs_no_python_of_the_cache(cache):
    fast, entered = cache.dispatcher(double), []
    fast(1), fast(2)
    previous = sys.getprofile()
    sys.setprofile(lambda frame, event, _: entered.append(frame.f_code.co_name) if event == "call" else None)
    try:
        fast(1)
    finally:
        sys.setprofile(previous)
    assert entered == ["<lambda>"]


def test_the_request_describes_the_call():
    requests, options = [], object()
    cache = OpcodeExecutorCache(lambda request: requests.append(request) or fold(request))
    fast = cache.dispatcher(double, options=options)
    fast(1, b=2, a=3)
    (request,) = requests
    assert (request.target, request.args, request.keywords) == (double, (1, 2, 3), ("b", "a"))
    assert (request.options, request.table) == (options, fast.table)


def test_failure_comes_from_the_newest_comparable_entry():
    failures = []
    cache = OpcodeExecutorCache(lambda request: failures.append(request.failure()) or fold(request))
    fast = cache.dispatcher(double)
    fast(1), fast(2), fast(1), fast(3, other=0), fast(4)
    assert [failure and (failure.expected, failure.found) for failure in failures] == [
        None,
        ("1", "2"),
        None,
        ("2", "4"),
    ]


def test_the_layout_of_the_arguments_is_part_of_the_key(cache):
    fast = cache.dispatcher(double)
    for _ in range(2):
        fast(1), fast(x=1), fast(1, aa=0), fast(1, bb=0), fast(1, aa=0, bb=0), fast(1, bb=0, aa=0)
    fast(1, **{"a".center(2, "a"): 0})  # an equal name that is another object
    assert counts(cache) == (6, 7)


def test_context_and_options_are_compared_by_identity():
    variable = contextvars.ContextVar("settings")
    cache = OpcodeExecutorCache(fold, context=variable)
    first, second = [], []
    for _ in range(2):
        cache.dispatcher(double)(1)
        for value in first, second:
            cache.dispatcher(double, options=value)(1)
            token = variable.set(value)
            cache.dispatcher(double)(1)
            variable.reset(token)
    assert counts(cache) == (5, 5)


def test_recently_hit_entries_are_tried_first():
    tried = []

    def translate(request):
        (x,) = request.args
        return Translation([Is(Call(lambda: tried.append(x)), None), Equals(X, x)], None)

    fast = OpcodeExecutorCache(translate).dispatcher(double)
    fast(1), fast(2), fast(3)
    tried.clear()
    fast(1), fast(1), fast(2)
    assert tried == [3, 2, 1, 1, 1, 3, 2]


def test_results_stay_right_past_the_size_limit(cache):
    fast = cache.dispatcher(double)
    expected = [("translated", 2 * x) if x < 20 else 2 * x for x in range(30)]
    with pytest.warns(RuntimeWarning, match=r"double .* 20 .* x == 19 \(expected 19, found 20\)") as warned:
        assert [fast(x) for x in [*range(30), *range(30)]] == expected * 2
    assert [warning.filename for warning in warned] == [__file__]
    assert counts(cache) == (20, 20)


def test_a_full_table_reads_the_policy_again_only_in_another_context():
    limit, reads, full = contextvars.ContextVar("limit", default=1), [], []

    def policy():
        reads.append(limit.get())
        return CachePolicy(size_limit=limit.get())

    fast = OpcodeExecutorCache(fold, context=limit, policy=policy, on_full=full.append).dispatcher(double)
    assert [fast(x) for x in (1, 1, 2, 3, 4)] == [("translated", 2), ("translated", 2), 4, 6, 8]
    limit.set(2)
    assert [fast(5), fast(6)] == [("translated", 10), 12]
    assert reads == [1, 1, 2, 2]
    assert [request.args for request in full] == [(2,)]


def test_children_have_their_own_limit_and_history():
    cache = OpcodeExecutorCache(fold, policy=lambda: CachePolicy(size_limit=1))
    root = cache.new_table("root")
    tables = [root, root.child(1), root.child(2), root.child(1).child(1)]
    root.history["seen"] = True
    assert root.child(1) is tables[1]
    assert [cache.dispatcher(double, table)(x)[1] for x, table in enumerate(tables)] == [0, 2, 4, 6]
    assert [(len(table), len(table.history)) for table in tables] == [(1, 1), (1, 0), (1, 0), (1, 0)]


def test_clear_empties_everything_and_dispatchers_stay_valid():
    full = []
    cache = OpcodeExecutorCache(fold, policy=lambda: CachePolicy(size_limit=1), on_full=full.append)
    tables = [cache.table(double.__code__), cache.table(double.__code__).child("k"), cache.new_table("own")]
    dispatchers = [cache.dispatcher(double, table) for table in tables]
    for rounds in 1, 2:
        for fast in dispatchers:
            assert [fast(1), fast(1), fast(2)] == [("translated", 2), ("translated", 2), 4]
            fast.table.history["seen"] = True
        assert (*counts(cache), len(full)) == (3, 3, 3 * rounds)
        cache.clear()
        assert counts(cache) == (0, 0)
        assert [(len(table), table.history) for table in tables] == [(0, {})] * 3


def test_a_guard_may_clear_the_cache():
    cache = OpcodeExecutorCache(lambda request: Translation([Is(Call(cache.clear), None)], CustomCode(str, (X,))))
    fast = cache.dispatcher(double)
    assert [fast(1), fast(2)] == ["1", "2"]
    assert (cache.hit_count, len(fast.table)) == (1, 0)


def test_after_a_streak_only_guards_on_inputs_are_tested():
    state = {"mode": 0}

    def translate(request):
        mode = state["mode"]
        guards = [TypeIs(X, type(request.args[0])), Equals(Item(Call(state.copy), "mode"), mode)]
        return Translation(guards, CustomCode(lambda x: mode, (X,)))

    fast = OpcodeExecutorCache(translate, policy=lambda: CachePolicy(skip_guards_after=3)).dispatcher(double)
    assert [fast(1) for _ in range(3)] == [0, 0, 0]
    state["mode"] = 1
    assert [fast(1) for _ in range(4)] == [1, 1, 1, 1]  # two hits were too few to skip anything
    state["mode"] = 2
    assert fast(1) == 1
    assert fast("another type") == 2
    assert fast(1) == 2  # that miss ended the streak


@pytest.mark.parametrize("answers", [(True, False), (False, True)])
def test_cross_check_reports_a_disagreement(answers):
    impure = Call(iter([True, True, *answers]).__next__)
    cache = OpcodeExecutorCache(
        lambda request: Translation([Is(impure, True)], CustomCode(str, (X,))),
        policy=lambda: CachePolicy(cross_check=True),
    )
    fast = cache.dispatcher(double)
    assert [fast(1), fast(2)] == ["1", "2"]
    with pytest.raises(CrossCheckError, match="accepted" if answers[0] else "rejected"):
        fast(3)


def test_bad_arguments_are_explained(cache):
    with pytest.raises(TypeError, match="len has no code object"):
        cache.dispatcher(len)
    with pytest.raises(TypeError, match="must be callable"):
        cache.dispatcher(3)
    with pytest.raises(TypeError, match="must be a ContextVar"):
        OpcodeExecutorCache(fold, context="settings")


def test_the_readme_example():
    readme = Path(__file__).parents[2] / "packages" / "sot-guards" / "README.md"
    (example,) = re.findall(r"```python\n(.*?)```", readme.read_text(), re.DOTALL)
    namespace = {}
    exec(example, namespace)
    assert namespace["cache"].translate_count == 2
