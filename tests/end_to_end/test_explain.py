import html.parser
import io
import json
import time
from pathlib import Path

import paddle
import pytest
from paddle import nn

import sot
from sot_executor.reporting import progress
from sot_executor.tools.explain import reference


def branching(x, mode="plain"):
    y = paddle.cummax(x * 2 + 1)[0]
    if y.sum() > 0:  # <script>alert("source")</script>
        y = y - 1
    return y if mode == "plain" else -y


def test_a_break_has_an_id_a_line_a_cause_and_a_hint():
    report = sot.explain(branching)(paddle.ones([3]))
    [found] = report.breaks
    assert (found.id, found.filename, found.lineno) == (
        "tensor-branch",
        __file__,
        branching.__code__.co_firstlineno + 2,
    )
    assert "data in a tensor" in found.reason and "paddle.where" in found.hint
    assert (len(report.graphs), report.result.tolist()) == (2, [2, 2, 2])
    assert "x: float32[3] on cpu" in report.guards
    assert all(part in str(report) for part in (f"{__file__}:{found.lineno}", "if y.sum() > 0", found.hint))


def test_a_break_inside_paddle_is_reported_at_the_users_line():
    def f(x):
        return paddle.geometric.segment_sum(x, x.astype("int64"))

    [found] = sot.explain(f)(paddle.ones([3])).breaks
    assert (found.id, found.source) == (
        "data-dependent-shape",
        'return paddle.geometric.segment_sum(x, x.astype("int64"))',
    )


def test_it_says_which_ops_are_replayed_and_why():
    def where_ops_run(**options):
        graph = sot.explain(branching, **options)(paddle.ones([3])).as_dict()["graphs"][0]
        return {op["op"]: (op["runs_on"], op["why"]) for op in graph["ops"]}

    assert where_ops_run()["Tensor.__mul__"] == ("native", None)
    assert where_ops_run()["cummax"] == ("replay", "the compiler has no rule for this op")
    assert where_ops_run(backend="replay")["Tensor.__mul__"][0] == "replay"
    assert where_ops_run(backend="pir")["cummax"] == ("pir", None)


def test_a_retranslation_names_the_guard_with_its_old_and_new_value():
    layer = nn.Sequential(nn.LeakyReLU(0.5))
    explained = sot.explain(layer)
    assert explained(paddle.ones([2])).retranslations == []
    layer[0]._negative_slope = 0.25
    report = explained(paddle.ones([2]))
    [again] = report.retranslations
    assert (again.old, again.new) == ("0.5", "0.25")
    assert ".0._negative_slope == 0.5` failed" in str(report)


def test_it_explains_code_that_is_already_translated_and_cached():
    fast = sot.symbolic_translate(branching, backend="replay")
    fast(paddle.ones([3]))
    report = sot.explain(fast)(paddle.ones([3]))
    assert [graph["backend"] for graph in report.as_dict()["graphs"]] == ["replay"] * 2
    assert json.loads(json.dumps(report.as_dict())) == report.as_dict()


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_users_text_stays_text():
    explained = sot.explain(branching)
    explained(paddle.ones([3]), "<img src=x>")
    report = explained(paddle.ones([3]), "</pre><script>")
    for page in (Page(report.html()), Page(report._repr_html_())):
        assert page.tags.count("svg") == len(report.graphs)
        assert not {"script", "img", "link"} & set(page.tags) and not {"src", "href"} & page.attributes
        assert '<script>alert("source")</script>' in page.text and "'<img src=x>'" in page.text


@pytest.mark.needs_paddle_3_3("has other ops than the page lists")
@pytest.mark.parametrize("name", reference.PAGES)
def test_the_generated_pages_are_current(name):
    assert (Path(__file__).parents[2] / "docs" / name).read_text(encoding="utf-8") == reference.PAGES[name]()


@pytest.mark.parametrize(
    ("terminal", "quiet_seconds", "shown"), [(True, 0, True), (False, 0, False), (True, 600, False)]
)
def test_progress_is_shown_only_on_a_terminal_and_only_for_slow_work(monkeypatch, terminal, quiet_seconds, shown):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet_seconds)

    def backend(graph, example_inputs):
        while shown and "compiling" not in stream.getvalue():
            time.sleep(0.01)
        return graph

    sot.symbolic_translate(lambda x: x + 1, backend=backend)(paddle.ones([1]))
    assert ("sot: compiling graph0" in stream.getvalue(), stream.getvalue().endswith("\r\x1b[K")) == (shown, shown)


def test_generated_code_shows_in_tracebacks():
    def backend(graph, example_inputs):
        return lambda x: 1 / 0

    fast = sot.symbolic_translate(lambda x: x + 1, backend=backend)
    with sot.override(strict_mode=True), pytest.raises(sot.InternalError) as caught:
        for _ in range(2):
            fast(paddle.ones([1]))
    assert "= run(i0)" in str(pytest.ExceptionInfo.from_exception(caught.value.__cause__).getrepr(style="native"))
