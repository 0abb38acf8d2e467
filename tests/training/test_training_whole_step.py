"""Forward, `backward()`, the optimizer and `clear_grad()` in one translated function, beside an eager twin."""

import runpy

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle import nn, optimizer

import sot
from sot_executor.backends.choices import wrapping
from sot_executor.paddle_abi import engine
from sot_executor.tools.check import Checker

COMPILES = engine.pack_hook() is not None

OPTIMIZERS = {
    "SGD": optimizer.SGD,
    "SGD with decay": lambda **more: optimizer.SGD(weight_decay=0.1, **more),
    "Momentum": optimizer.Momentum,
    "Nesterov": lambda **more: optimizer.Momentum(momentum=0.7, use_nesterov=True, weight_decay=0.1, **more),
    "Adam": optimizer.Adam,
    "AMSGrad": lambda **more: optimizer.Adam(beta2=0.5, amsgrad=True, weight_decay=0.1, **more),
    "AdamW": lambda **more: optimizer.AdamW(weight_decay=0.3, **more),
    "AdamW, in part": lambda **more: optimizer.AdamW(apply_decay_param_fun=lambda name: ".w_" in name, **more),
}
REPLAYED = {
    **{name: getattr(optimizer, name) for name in "Adadelta Adagrad Adamax Lamb NAdam RAdam RMSProp".split()},
    "merged Momentum": lambda **more: optimizer.Momentum(use_multi_tensor=True, **more),
    "rescaled Momentum": lambda **more: optimizer.Momentum(rescale_grad=0.5, **more),
}


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))


class Trainer:
    def __init__(self, make_optimizer=optimizer.AdamW, make_model=mlp, dtype="float32", **options):
        paddle.seed(0)
        self.model, self.dtype, self.log = make_model().to(dtype=dtype), dtype, []
        self.parameters = self.model.parameters()
        options = {"learning_rate": 0.05} | {name: make() for name, make in options.items()}
        self.optimizer = make_optimizer(parameters=self.parameters, **options)

    def loss(self, x, y):
        return F.cross_entropy(self.model(x), y)

    def step(self, x, y):
        loss = self.loss(x, y)
        loss.backward()
        self.optimizer.step()
        self.optimizer.clear_grad()
        return loss

    def batch(self, seed, size=5):
        random = np.random.default_rng(seed)
        return paddle.to_tensor(random.normal(size=(size, 4)), self.dtype), paddle.to_tensor(
            random.integers(0, 3, size)
        )

    def state(self):
        saved = [x for x in self.optimizer.state_dict().values() if isinstance(x, paddle.Tensor)]
        marks = [engine.state_of(x) for x in self.parameters]
        return [*self.model.state_dict().values(), *(x.grad for x in self.parameters), *saved, marks, self.log]


def assert_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, (list, tuple)):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif not isinstance(want, paddle.Tensor):
        assert got == want
    elif want._is_initialized():
        facts = [(x.dtype, x.shape, x.stop_gradient, x.is_leaf, x.inplace_version) for x in (got, want)]
        assert facts[0] == facts[1]
        tolerance = 1e-9 if want.dtype == paddle.float64 else 2e-4
        np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=tolerance, atol=tolerance / 10)
    else:
        assert not got._is_initialized()


def train(step=Trainer.step, between=lambda trainer, at: None, sizes=(5,) * 4, backend=None, **options):
    """Compares after each step. Gives the report and the counters of those after the first, which is eager."""
    eager, translated = Trainer(**options), Trainer(**options)
    for trainer in (eager, translated):
        paddle.seed(1)
        step(trainer, *trainer.batch(0))
    sot.reset()
    explained = sot.explain(step)
    with sot.override(strict_mode=True, backend=backend or "native"):
        for at, size in enumerate(sizes):
            results = []
            for trainer, run in ((eager, step), (translated, explained)):
                paddle.seed(at)
                between(trainer, at)
                results.append(run(trainer, *trainer.batch(at, size)))
            assert_same([results[1].result, translated.state()], [results[0], eager.state()])
    return results[1], sot.stats()


def assert_one_program(outcome, translations=1, calls=4):
    report, stats = outcome
    assert (report.breaks, stats.translations, stats.graphs) == ([], translations, translations)
    if COMPILES:
        assert "backward" not in str(report).partition("Replayed")[2]
        assert stats.native_runs == calls - translations


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_is_one_program(name, dtype):
    outcome = train(make_optimizer=OPTIMIZERS[name], dtype=dtype)
    assert_one_program(outcome)
    assert "Replayed" not in str(outcome[0]) or not COMPILES


@pytest.mark.parametrize("name", REPLAYED)
def test_other_optimizers_are_in_the_graph(name):
    report, stats = train(make_optimizer=REPLAYED[name])
    assert (report.breaks, stats.graphs) == ([], 1)


@pytest.mark.parametrize("backend", ["replay", "pir"])
def test_other_backends(backend):
    assert train(backend=backend)[1].graphs == 1


@pytest.mark.parametrize("clip", [nn.ClipGradByGlobalNorm, nn.ClipGradByNorm, nn.ClipGradByValue])
def test_clipping(clip):
    outcome = train(grad_clip=lambda: clip(0.05))
    assert_one_program(outcome)
    assert "Replayed" not in str(outcome[0]) or not COMPILES


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_clipping_by_hand(clip):
    def step(self, x, y):
        self.optimizer.clear_grad()
        self.loss(x, y).backward()
        norm = clip(self.parameters, 0.05)
        self.optimizer.step()
        return norm

    assert train(step)[0].breaks == []


def test_a_schedule_causes_no_translation():
    def between(trainer, at):
        trainer.optimizer._learning_rate.step()

    assert_one_program(train(between=between, learning_rate=lambda: optimizer.lr.CosineAnnealingDecay(0.1, 5)))
    assert_one_program(train(between=lambda trainer, at: trainer.optimizer.set_lr(0.1 / (1 + at))))


def test_a_scheduler_may_step_inside():
    def step(self, x, y):
        loss = self.step(x, y)
        self.optimizer._learning_rate.step()
        return loss

    _, stats = train(step, sizes=[5] * 8, learning_rate=lambda: optimizer.lr.StepDecay(0.1, 2))
    assert (stats.graph_breaks, stats.translations) == (0, 2)


def test_groups_of_parameters():
    def grouped(parameters, **more):
        groups = [{"params": parameters[:2]}, {"params": parameters[2:], "learning_rate": 0.5, "weight_decay": 0.2}]
        return optimizer.AdamW(parameters=groups, **more)

    assert_one_program(train(make_optimizer=grouped))


def test_the_batch_may_vary():
    assert_one_program(train(sizes=[5, 3, 7, 2, 9]), translations=2, calls=5)


@pytest.mark.parametrize("set_to_zero", [True, False])
@pytest.mark.parametrize("place", range(4))
def test_clearing_may_come_anywhere(place, set_to_zero):
    def step(self, x, y):
        def clear(at):
            if at == place:
                self.optimizer.clear_grad(set_to_zero)

        clear(0)
        loss = self.loss(x, y)
        clear(1)
        loss.backward()
        self.optimizer.step()
        clear(2)
        return loss, self.parameters[0].grad

    report, stats = train(step)
    assert (report.breaks, stats.graphs) == ([], 1)


def test_batch_norm_and_dropout():
    def model():
        return nn.Sequential(nn.Linear(4, 6, bias_attr=False), nn.BatchNorm1D(6), nn.Dropout(0.3), nn.Linear(6, 3))

    report, stats = train(make_model=model)
    assert (report.breaks, stats.graphs) == ([], 1)


@pytest.mark.parametrize("backend", ["native", "replay"])
@pytest.mark.parametrize("clears_first", [False, True])
def test_a_bad_label_leaves_what_eager_leaves(clears_first, backend):
    def step(self, x, y):
        try:
            if clears_first:
                self.optimizer.clear_grad()
            self.loss(x, y + self.shift).backward()
        except IndexError:
            return "refused"
        return self.optimizer.step()

    def between(trainer, at):
        trainer.shift = paddle.full([], 7 * (at == 2), "int64")

    def model():
        return nn.Sequential(nn.Linear(4, 3, bias_attr=False), nn.BatchNorm1D(3))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "shift", 0, raising=False)
        train(step, between, make_model=model, backend=backend)


def test_gradients_accumulate():
    def step(self, x, y):
        for part in (slice(2), slice(2, 5)):
            (F.mse_loss(self.model(x[part]), x[part, :3]) / 2).backward()

    assert_one_program(train(step))


def test_two_losses_share_a_forward_pass():
    def step(self, x, y):
        logits = self.model(x)
        logits.square().mean().backward(retain_graph=True)
        paddle.autograd.backward([logits, logits.sum()], [x[:, :3], x[0, 0]])
        self.optimizer.step()
        self.optimizer.clear_grad(False)
        return logits

    assert_one_program(train(step))


def test_two_steps_in_a_row():
    def step(self, x, y):
        for _ in range(2):
            self.model(x).square().mean().backward()
            self.optimizer.step()
            self.optimizer.clear_grad(False)

    assert_one_program(train(step))


def test_derivatives_in_the_loss():
    def step(self, x, y):
        x = x.detach()
        x.stop_gradient = False
        value = self.model(x).sum()
        (slope,) = paddle.grad(value, x, create_graph=True)
        (slope + value).square().mean().backward()
        self.optimizer.step()
        self.optimizer.clear_grad()
        return x.grad

    report, stats = train(step)
    assert (report.breaks, stats.graphs) == ([], 1)
    assert "left to Paddle" not in str(report) or not COMPILES


def test_a_history_may_pass_through_a_write():
    def step(self, x, y):
        rows = x * self.parameters[0][0, 0]
        rows[0] = self.parameters[1][:4]
        rows.sum().backward()
        return [p.grad for p in self.parameters]

    assert train(step, lambda trainer, at: trainer.optimizer.clear_grad(False))[0].breaks == []


def test_results_cannot_be_differentiated_again():
    report, _ = train()
    with pytest.raises(SystemError, match="backward twice"):
        (report.result * 2).backward()


def test_a_retained_graph_and_other_results_still_can():
    def step(self, x, y):
        logits = self.model(x)
        other = self.parameters[0].square().sum()
        logits.sum().backward(retain_graph=True)
        self.log[:] = [logits, other]

    def between(trainer, at):
        for result in trainer.log:
            result.mean().backward()

    train(step, between)


HOOKS = {
    "on a gradient": lambda trainer, hook: trainer.parameters[0].register_hook(lambda g: hook() or g * 2),
    "after accumulation": lambda trainer, hook: trainer.parameters[0]._register_backward_hook(hook),
    "at the end": lambda trainer, hook: paddle.base.core.eager._add_backward_final_hook(hook),
}


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_that_comes_later_runs_in_its_turn(kind):
    def step(self, x, y):
        self.log.append("before")
        self.step(x, y)
        self.log.append("after")

    def between(trainer, at):
        if at == 2:
            HOOKS[kind](trainer, lambda: trainer.log.append("hook"))

    report, _ = train(step, between)
    assert "`backward` with a hook" in report.breaks[0].reason


def test_two_names_for_one_leaf():
    def pull(a, b):
        (a * b * b).sum().backward()

    fast = sot.symbolic_translate(pull)
    for alias in (paddle.ones_like, paddle.ones_like, lambda x: x, lambda x: x._tensor_use_gpudnn(False)):
        found = []
        for function in (fast, pull):
            a = paddle.full([2], 2.0)
            a.stop_gradient = False
            b = alias(a)
            b.stop_gradient = False
            function(a, b)
            found.append([a.grad, b.grad])
        assert_same(*found)


def test_sparse_gradients_cost_one_break_for_each_call():
    def step(self, x, y):
        self.model(y).square().sum().backward()
        self.optimizer.step()
        self.optimizer.clear_grad(False)

    report, stats = train(step, make_optimizer=optimizer.SGD, make_model=lambda: nn.Embedding(3, 2, sparse=True))
    assert [found.id for found in report.breaks] == ["autograd", "optimizer", "optimizer"]
    assert stats.translations == 4


def test_the_first_step_may_be_translated_too():
    eager, translated = Trainer(), Trainer()
    fast = sot.symbolic_translate(translated.step)
    for at in range(4):
        before = sot.stats()
        assert_same([fast(*eager.batch(at)), translated.state()], [eager.step(*eager.batch(at)), eager.state()])
    assert (sot.stats().translations, sot.stats().cache_hits) == (before.translations, before.cache_hits + 1)


def test_an_optimizer_may_be_translated_alone():
    eager, translated = Trainer(), Trainer()
    fast = sot.symbolic_translate(translated.optimizer.step)
    sot.reset()
    for at in range(4):
        for trainer, step in ((eager, eager.optimizer.step), (translated, fast)):
            trainer.loss(*trainer.batch(at)).backward()
            step()
        assert_same(translated.state(), eager.state())
    assert (sot.stats().graphs, sot.stats().native_runs) == (1, 2)


def test_a_checkpoint_loads_into_a_translated_step():
    def between(trainer, at):
        if at == 1:
            trainer.saved = {name: x.clone() for name, x in trainer.optimizer.state_dict().items()}
        if at == 3:
            trainer.optimizer.set_state_dict(trainer.saved)

    train(between=between, sizes=[5] * 5)


def test_a_backend_that_tries_the_graph_leaves_no_trace():
    def trying(graph, example_inputs):
        graph(*example_inputs)
        return graph

    eager, translated = Trainer(), Trainer()
    fast = sot.symbolic_translate(lambda *batch: translated.loss(*batch).backward(), backend=trying)
    for at in range(4):
        assert_same(
            [fast(*eager.batch(at)), translated.state()], [eager.loss(*eager.batch(at)).backward(), eager.state()]
        )


def test_check_and_export_leave_the_step_alone(tmp_path):
    checker = Checker()
    with wrapping(checker), sot.override(export=tmp_path):
        train(make_optimizer=optimizer.SGD)
    assert (checker.runs, checker.first_difference) == (3, None)
    assert "run_backward" in runpy.run_path(str(tmp_path / "graph0.py"), run_name="__main__")


@paddle.no_grad()
def _scale(self, x):
    return [p.grad.scale_(0.5) for p in self.parameters if p.grad is not None][:0]


@paddle.no_grad()
def _descend(self, x):
    return [p.subtract_(0.1 * p.grad) for p in self.parameters if p.grad is not None][:0]


def _retain(self, x):
    loss = self.model(x).mean()
    loss.backward(retain_graph=True)
    return loss


def _both(self, x):
    hidden = self.model[0](x)
    result = self.model[2](hidden)
    result.backward(x[:, :3])
    return hidden, result.detach(), result[0]


ACTIONS = {
    "backward": lambda self, x: self.model(x).square().mean().backward(),
    "partial backward": lambda self, x: self.model[0](x).sum().backward(),
    "step": lambda self, x: self.optimizer.step(),
    "zero": lambda self, x: self.optimizer.clear_grad(),
    "release": lambda self, x: self.optimizer.clear_grad(False),
    "keep": lambda self, x: self.log.append(self.parameters[0].grad),
    "scale": _scale,
    "descend": _descend,
    "retain": _retain,
    "both": _both,
    "grad": lambda self, x: paddle.grad(self.model(x).sum(), self.parameters[0]),
    "freeze": lambda self, x: setattr(self.parameters[1], "stop_gradient", not self.parameters[1].stop_gradient),
    "assign": lambda self, x: setattr(self.parameters[3], "grad", x[0, :3].clone()),
    "add": lambda self, x: None if self.parameters[1].grad is None else self.parameters[1].grad.sum() + x,
    "break": lambda self, x: sot.psdb.breakgraph(),
}
_PLANS = st.lists(st.sampled_from(list(ACTIONS.values())), max_size=6)


@settings(max_examples=25)
@given(inside=_PLANS, outside=_PLANS)
def test_any_order_of_events_leaves_what_eager_leaves(inside, outside):
    def step(self, x, y):
        return [action(self, x) for action in inside]

    def between(trainer, at):
        for action in outside[at % 2 :]:
            action(trainer, trainer.batch(9)[0])

    train(step, between, sizes=[5] * 6, make_optimizer=optimizer.Momentum, dtype="float64")
