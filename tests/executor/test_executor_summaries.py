"""A repeated layer is interpreted a few times, and its later calls are copied from a summary."""

import contextlib
import warnings

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle import nn

import sot
from sot_executor.capture.summaries import calls, ops

WIDTH, DEPTH = 4, 8


class Shared:
    def __init__(self):
        self.scale, self.boxes = 2.0, []


class Block(nn.Layer):
    def __init__(self, body, shared):
        super().__init__()
        self.linear, self.gain, self.body, self.shared = nn.Linear(WIDTH, WIDTH), 1.5, body, shared

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


class Stack(nn.Layer):
    """`between(stack, index, x)` runs before each block."""

    def __init__(self, body, between=None):
        super().__init__()
        self.shared, self.between = Shared(), between
        self.blocks = nn.LayerList(Block(body, self.shared) for _ in range(DEPTH))

    def forward(self, x):
        for index, block in enumerate(self.blocks):
            if self.between:
                self.between(self, index, x)
            x = block(x)
        return x


def plain(block, x):
    return (block.linear(x) * block.gain * block.shared.scale).tanh()


@pytest.fixture
def copied(monkeypatch):
    """The number of ops in each call that was copied."""
    counts, record = [], ops.Ops._record
    monkeypatch.setattr(ops.Ops, "_record", lambda self, *args: counts.append(len(self._nodes)) or record(self, *args))
    return counts


def twice(jit, model):
    fast = jit(model)
    return [fast(paddle.randn([3, WIDTH])) for _ in range(2)]


def test_a_copied_layer_has_the_graph_and_the_guards_of_an_interpreted_one(copied, monkeypatch):
    model, x = Stack(plain), paddle.randn([3, WIDTH])

    def capture():
        graphs = []
        sot.symbolic_translate(model, backend=lambda graph, _: graphs.append(graph) or graph)(x)
        sot.reset()
        guards = {str(guard) for guard in sot.explain(model)(x).guards}
        guards -= {f"{guard.partition(' is ')[0]} is not MISSING" for guard in guards if " is callee" in guard}
        return [(node.op, node.location) for node in graphs[0].nodes], len(graphs[0].inputs), guards

    with_summaries = capture()
    assert copied.count(4) >= DEPTH - 2
    monkeypatch.setattr(calls._Summaries, "_by_summary", lambda *_: None)
    assert with_summaries == capture()


def test_gradients_pass_through_copied_layers(same_as_eager, copied):
    def scenario(jit):
        model = Stack(plain)
        sum(twice(jit, model)).sum().backward()
        return [weight.grad for weight in model.parameters()]

    same_as_eager(scenario)
    assert copied


def _hook(block):
    block.register_forward_post_hook(lambda layer, inputs, output: output + 1)


CHANGES = {
    "a number": lambda block: setattr(block, "gain", -3.0),
    "the type of a number": lambda block: setattr(block, "gain", 2),
    "a shared object": lambda block: setattr(block, "shared", type("Other", (), {"scale": 7.0})),
    "a sublayer": lambda block: setattr(block, "linear", nn.Tanh()),
    "a bias": lambda block: setattr(block, "linear", nn.Linear(WIDTH, WIDTH, bias_attr=False)),
    "a frozen weight": lambda block: setattr(block.linear.weight, "stop_gradient", True),
    "a method": lambda block: setattr(block, "forward", paddle.sin),
    "a hook": _hook,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("is_early", [True, False], ids=["before the translation", "after it"])
def test_one_layer_may_differ(same_as_eager, copied, change, is_early):
    def scenario(jit):
        model = Stack(plain)
        before = [] if is_early else twice(jit, model)
        change(model.blocks[5])
        return before, twice(jit, model)

    same_as_eager(scenario)
    assert copied


def _keep_input(at):
    def between(stack, index, x):
        if index in at:
            stack.shared.kept = x

    return between


def _set_scale(stack, index, x):
    if index == 5:
        stack.shared.scale = -1.0


def _set_gain(stack, index, x):
    if index == 2:
        stack.blocks[6].gain = -1.0


def _swap_sublayers(stack, index, x):
    if index == 1:
        late = stack.blocks[6]._sub_layers, stack.blocks[7]._sub_layers
        late[0]["linear"], late[1]["linear"] = late[1]["linear"], late[0]["linear"]


def _append(stack, index, x):
    if index == 0:
        stack.shared.log = []
    if index == 5:
        stack.shared.log.append(1)


def _append_behind_many(stack, index, x):
    if index == 0:
        for _ in range(300):
            stack.shared.boxes.append(x)
        stack.shared.boxes.append([])
    if index == 5:
        stack.shared.boxes[-1].append(1)


def _generate(stack, index, x):
    if index == 0:
        stack.shared.numbers = (1.0 if turn < 5 else 3.0 for turn in range(DEPTH))


def _name_layer(at):
    def between(stack, index, x):
        if index == 0:
            stack.shared.layer = stack.blocks[at]

    return between


def _rank_layers(stack, index, x):
    if index == 0:
        stack.shared.ranks = {block: float(at > 5) for at, block in enumerate(stack.blocks)}


def _count(block, x):
    block.shared.count = getattr(block.shared, "count", 0) + 1
    return block.linear(x) * (block.shared.count > 5)


def _toggle(block, x):
    block.shared.scale = -block.shared.scale
    return plain(block, x)


def _restore(block, x):
    before, block.shared.scale = block.shared.scale, 5.0
    y = plain(block, x)
    block.shared.scale = before
    return y


def _without_gradients(block, x):
    with paddle.no_grad():
        y = block.linear(x)
    return x + y


TRAPS = {
    **{
        f"inputs {at} are kept": (lambda block, x: block.linear(x) + block.shared.kept, _keep_input(at))
        for at in [(0,), (0, 1), (0, 2), (0, 1, 2), (0, 1, 2, 3, 4), (0, 6)]
    },
    **{
        f"layer {at} is named": (lambda block, x: block.shared.layer.linear(block.linear(x)), _name_layer(at))
        for at in (0, 1, 2, 6)
    },
    "a layer knows itself": (lambda block, x: block.linear(x) * (block is block.shared.layer), _name_layer(6)),
    "an input is recognised": (lambda block, x: block.linear(x) * (x is block.shared.kept), _keep_input((0, 6))),
    "layers are keys": (lambda block, x: block.linear(x) + block.shared.ranks[block], _rank_layers),
    "a shared number is set": (plain, _set_scale),
    "a later layer is set": (plain, _set_gain),
    "later layers are swapped": (plain, _swap_sublayers),
    "a shared list grows": (lambda block, x: block.linear(x) + len(block.shared.log), _append),
    "a list behind many grows": (lambda block, x: block.linear(x) + len(block.shared.boxes[-1]), _append_behind_many),
    "a generator advances": (lambda block, x: block.linear(x) * next(block.shared.numbers), _generate),
    "calls are counted": (_count, None),
    "a number toggles": (_toggle, None),
    "a number is restored": (_restore, None),
    "random numbers": (lambda block, x: nn.functional.dropout(block.linear(x)), None),
    "a write in place": (lambda block, x: block.linear(x).add_(x), None),
    "a change of mode": (_without_gradients, None),
    "strides": (lambda block, x: block.linear(x).t().t() * x.is_contiguous(), None),
}


@pytest.mark.parametrize(("body", "between"), TRAPS.values(), ids=TRAPS)
def test_what_a_layer_reaches_besides_its_arguments(same_as_eager, body, between):
    same_as_eager(lambda jit: twice(jit, Stack(body, between)))


def _each(blocks, x):
    x = x.detach() * 1
    for block in blocks:
        x = block(x)
    return x


def test_one_call_is_enough_for_a_summary(same_as_eager, copied):
    same_as_eager(lambda jit: paddle.no_grad()(jit(_each))(Stack(plain).blocks, paddle.ones([3, WIDTH])))
    assert copied.count(4) == DEPTH - 1


def test_a_translation_serves_within_a_handler_too():
    fast, x = sot.symbolic_translate(Stack(plain)), paddle.ones([3, WIDTH])
    fast(x)
    try:
        raise KeyError
    except KeyError:
        fast(x)
    assert sot.stats().translations == 1


def _by_parent(stack):
    for block in stack.blocks:
        vars(block)["first"] = lambda: stack.blocks[0]
    return stack.blocks


def _by_list(stack):
    blocks = list(stack.blocks)
    for block in blocks:
        block.first = lambda: blocks[0]
    return blocks


def _by_class(stack):
    holder = type("Holder", (), {"blocks": list(stack.blocks)})
    for block in stack.blocks:
        block.first = lambda: holder.blocks[0]
    return holder.blocks


@pytest.mark.parametrize("link", [_by_parent, _by_list, _by_class])
def test_the_first_layer_may_reach_itself_by_a_path_that_all_share(same_as_eager, link):
    def run(blocks, x):
        blocks[-1].first()  # so the trace has read that path before the first layer takes it
        return _each([blocks[at] for at in range(DEPTH - 1)], x)

    def scenario(jit):
        blocks = link(Stack(lambda block, x: block.first().linear(x).tanh()))
        with paddle.no_grad():
            return [jit(run)(blocks, paddle.ones([3, WIDTH])) for _ in range(2)]

    same_as_eager(scenario)


def test_the_first_layer_may_be_among_the_arguments(same_as_eager):
    def run(blocks, x):
        x = x * 1
        for block in blocks:
            x = block(x, blocks[0])
        return x

    blocks = Stack(lambda block, x, first: block.linear(x) + (first is block)).blocks
    same_as_eager(lambda jit: paddle.no_grad()(jit(run))(blocks, paddle.ones([3, WIDTH])))


def _count_own(block, x):
    block.shared.counts["calls"] += 1
    return block.linear(x) + block.shared.counts["calls"]


def _set_once(block, x):
    is_first = "seen" not in block.shared.counts
    block.shared.counts["seen"] = True
    return block.linear(x) + is_first


def _measure_then_set(block, x):
    size = len(block.shared.counts)
    block.shared.counts["seen"] = True
    return block.linear(x) + size


def _set_unread(block, x):
    block.shared.counts["calls"] = 5
    return block.linear(x) + block.shared.counts["calls"]


@pytest.mark.parametrize("body", [_count_own, _set_once, _measure_then_set, _set_unread])
def test_the_first_layer_may_be_the_first_to_change_what_all_share(same_as_eager, body):
    def scenario(jit):
        stack = Stack(body)
        stack.shared.counts = {"calls": 0}
        with paddle.no_grad():
            return [jit(_each)(stack.blocks, paddle.ones([3, WIDTH])) for _ in range(2)], stack.shared.counts

    same_as_eager(scenario)


def test_a_number_that_varies_in_one_layer_is_not_the_next_one_s(same_as_eager):
    def scenario(jit):
        stack, seen = Stack(plain), []
        for gain in (1.0, 2.0, 3.0):
            stack.blocks[0].gain = gain
            seen.append(paddle.no_grad()(jit(_each))(stack.blocks, paddle.ones([3, WIDTH])))
        return seen

    same_as_eager(scenario)


OWN = {
    "an array": (lambda at: np.full([WIDTH], at, "float32"), lambda block, x: x + paddle.to_tensor(block.own)),
    "an index": (lambda at: np.array([at % 3, 1, 0]), lambda block, x: x[block.own] * 2),
    "a NumPy scalar": (np.float32, lambda block, x: x + block.own),
    "a length": (lambda at: paddle.ones([at + 2]), lambda block, x: x + block.own.shape[0]),
    "a message": (lambda at: f"layer {at}", lambda block, x: warnings.warn(block.own, stacklevel=1) or x + 1),
}


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize(("make", "body"), OWN.values(), ids=OWN)
def test_each_layer_has_its_own(same_as_eager, make, body, dynamic):
    def scenario(jit):
        blocks = Stack(body).blocks
        for at, block in enumerate(blocks):
            block.own = make(at)
        with warnings.catch_warnings(record=True) as caught, sot.override(specialized_dim_numbers="no"):
            warnings.simplefilter("always")
            results = [paddle.no_grad()(jit(_each))(blocks, paddle.rand([3, WIDTH])) for _ in range(2)]
        return results, [str(each.message) for each in caught if str(each.message).startswith("layer")]

    same_as_eager(scenario, dynamic=dynamic)


@pytest.mark.parametrize("bad", [None, 6])
def test_layers_with_dropout_are_copied_and_draw_as_in_eager(same_as_eager, copied, monkeypatch, bad):
    monkeypatch.setattr("sot_executor.base.threads.program_has_several", lambda: False)  # pytest-xdist has one more

    def body(block, x):
        return nn.functional.dropout(x) + nn.functional.embedding(block.ids, block.linear.weight)

    def scenario(jit):
        model, results = Stack(body), []
        for at, block in enumerate(model.blocks):
            block.register_buffer("ids", paddle.to_tensor([0, 1, 99 if at == bad else 2]))
        with contextlib.suppress(ValueError):
            results = twice(jit, model)
        return results, paddle.rand([2])

    same_as_eager(scenario)
    assert len(copied) >= 4


def _tie_within(stack):
    stack.blocks[0].other = stack.blocks[0].linear.weight


def _tie_across(stack):
    stack.blocks[5].linear.weight = stack.blocks[5].other


FROZEN = {
    "weights": (lambda block, x: (block.linear(x) @ block.other).tanh(), None),
    "a weight's value": (lambda block, x: block.linear(x) * float(block.other.sum()), None),
    "a weight as the result": (lambda block, x: block.other, None),
    "the first layer has a tie": (lambda block, x: block.linear(x) @ block.other, _tie_within),
    "a later layer has a tie": (lambda block, x: block.linear(x) + (block.other is block.linear.weight), _tie_across),
    "all read the first layer": (lambda block, x: block.linear(x) @ block.first[0].linear.weight, None),
}


@pytest.mark.parametrize("name", FROZEN)
def test_frozen_layers_keep_their_own_weights(copied, name):
    body, tie = FROZEN[name]
    stack, x = Stack(body), paddle.randn([WIDTH, WIDTH])
    for block in stack.blocks:
        block.other, block.first = block.create_parameter([WIDTH, WIDTH]), [stack.blocks[0]]
    if tie:
        tie(stack)
    frozen = sot.freeze(nn.Sequential(nn.Tanh(), *stack.blocks))
    for _ in range(2):
        assert paddle.allclose(frozen(x), stack(x.tanh()), atol=1e-5)
    assert sot.stats().internal_errors == 0
    assert name != "weights" or len(copied) == DEPTH - 1


LISTS = {
    "are passed on": lambda block, pair: [block.linear(pair[1]), pair[0] * 1],
    "are changed": lambda block, pair: pair.reverse() or [block.linear(pair[0]), pair[1] * 1],
    "are returned": lambda block, pair: pair,
}


@pytest.mark.parametrize("body", LISTS.values(), ids=LISTS)
def test_lists_as_arguments_and_results(same_as_eager, body):
    def run(blocks, x):
        pairs = [[x * 1, x * 2]]
        for block in blocks:
            pairs.append(block(pairs[-1]))
        return pairs, [one is other for one, other in zip(pairs, pairs[1:])]

    def scenario(jit):
        blocks = Stack(body).blocks
        return [paddle.no_grad()(jit(run))(blocks, paddle.ones([3, WIDTH])) for _ in range(2)]

    same_as_eager(scenario)


def test_each_layer_gets_its_stores(same_as_eager, copied):
    def body(block, x):
        block.was_called = True
        return plain(block, x)

    def scenario(jit):
        model, seen = Stack(body), []
        for _ in range(2):
            for block in model.blocks:
                block.was_called = False
            seen += [jit(model)(paddle.ones([3, WIDTH])), [block.was_called for block in model.blocks]]
        return seen

    same_as_eager(scenario)
    assert 4 in copied


def test_a_store_is_seen_through_an_alias_that_only_one_layer_has(same_as_eager):
    def body(block, x):
        block.written.scale = 3.0
        return block.linear(x) * block.read.scale

    def scenario(jit):
        model = Stack(body)
        for block in model.blocks:
            block.written, block.read = Shared(), Shared()
        model.blocks[6].read = model.blocks[6].written
        return twice(jit, model)

    same_as_eager(scenario)


@pytest.mark.parametrize("stacklevel", [1, 4])
def test_each_layer_warns(same_as_eager, stacklevel):
    def body(block, x):
        warnings.warn("old", stacklevel=stacklevel)
        return plain(block, x)

    def scenario(jit):
        with warnings.catch_warnings(record=True) as caught:
            warnings.resetwarnings()
            warnings.simplefilter("always")
            twice(jit, Stack(body))
        return [each.lineno for each in caught if str(each.message) == "old"]

    same_as_eager(scenario)


def test_an_op_that_fails_in_a_copied_layer_raises_at_its_line(same_as_eager):
    def body(block, x):
        return x + nn.functional.embedding(block.ids, block.linear.weight)

    def scenario(jit):
        model = Stack(body)
        for at, block in enumerate(model.blocks):
            block.register_buffer("ids", paddle.to_tensor([0, 1, 99 if at == 6 else 2]))
        with pytest.raises(ValueError, match="99") as raised:
            twice(jit, model)
        return [entry.lineno for entry in raised.traceback if entry.name == "body"]

    same_as_eager(scenario)


def test_a_view_from_a_copied_layer_still_writes_through(same_as_eager, copied):
    def run(blocks, x):
        y = x
        for block in blocks:
            y = block(y)
        y.add_(paddle.ones([1]))
        return y[paddle.to_tensor([0])]

    def scenario(jit):
        blocks, x = [Block(lambda block, x: x.reshape([-1]), None) for _ in range(DEPTH)], paddle.zeros([4])
        for block in blocks:
            block.body = blocks[0].body
        return [jit(run)(blocks, x) for _ in range(2)], x

    same_as_eager(scenario)
    assert copied


def test_layers_with_a_growing_cache_are_copied(same_as_eager, copied):
    def body(block, x, past):
        keys, values = (paddle.concat([old, x], 1) for old in past)
        return block.linear(keys.sum(1, keepdim=True) / values.shape[1]), (keys, values)

    def step(blocks, x, caches):
        presents = []
        for block, past in zip(blocks, caches):
            x, present = block(x, past=past)
            presents.append(present)
        return x, presents

    @paddle.no_grad()
    def scenario(jit):
        blocks, x = [Block(body, None) for _ in range(DEPTH)], paddle.randn([1, 1, 2, WIDTH])
        caches = [(paddle.randn([1, 3, 2, WIDTH]), paddle.randn([1, 3, 2, WIDTH])) for _ in blocks]
        for _ in range(3):
            x, caches = jit(step)(blocks, x, caches)
        caches[6] = tuple(part[:, 1:] for part in caches[6])  # as a sliding window does
        return jit(step)(blocks, x, caches)

    assert same_as_eager(scenario).translations == 2
    assert max(copied) >= 5


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from([*TRAPS.values(), (plain, None)]),
    st.lists(st.tuples(st.integers(0, DEPTH - 1), st.sampled_from([*CHANGES.values()])), max_size=2),
    st.lists(st.tuples(st.integers(0, DEPTH - 1), st.integers(0, DEPTH - 1), st.booleans()), max_size=3),
)
def test_any_mix_of_differences_and_ties(trap, changes, ties):
    def observe(jit):
        paddle.seed(0)
        model = Stack(*trap)
        for one, other, is_whole in ties:
            if is_whole:
                model.blocks[one] = model.blocks[other]
            else:
                model.blocks[one].linear = model.blocks[other].linear
        seen = twice(jit, model)
        with contextlib.suppress(AttributeError):
            for at, change in changes:
                change(model.blocks[at])
            seen += twice(jit, model)
        return [x.tolist() for x in seen]

    sot.reset()
    assert observe(lambda model: sot.symbolic_translate(model, backend="replay")) == observe(lambda model: model)
    assert sot.stats().internal_errors == 0
