"""Channel-last convolutions, Winograd's algorithm and merged branches give what the evaluator gives for their plain
spelling, behind guard pages."""

import dataclasses
import random
import re

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from sot_kernels import CheckError, Program, Target, compile_program, dim, evaluate, ops, param, volume
from sot_kernels.constants import fold
from sot_kernels.ir.sizes import resolve
from sot_kernels.schedule import conv_costs
from sot_kernels.schedule.bounds import verify_steps
from sot_kernels.transforms.branches import merge_branches


def examples(count):
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


@pytest.fixture
def channels_last():
    """Every convolution that can have its channels last does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(conv_costs, "channels_first_cost", lambda *_: 1e15)
        yield


def whole_numbers(shape, numbers):
    return numbers.integers(-2, 3, shape).astype("float32")


def learnt_numbers(shape, numbers):
    return numbers.standard_normal(shape, "float32")


@pytest.fixture(scope="session")
def check(fenced, general_kernels):
    def check(program, target, expected, all_sizes=({},), pool=None, tolerance=0):
        # With a small cache, small operands already need the schedules for large ones.
        target, numbers = dataclasses.replace(target, l2_bytes=128 << 10), np.random.default_rng(0)
        folded, constants = fold(program, target)
        compiled = compile_program(folded, target, pool)
        with general_kernels():
            general = compile_program(folded, target, pool)
        assert expected in str(compiled)
        for sizes in all_sizes:
            verify_steps(compiled.steps, sizes)
            make = learnt_numbers if tolerance else whole_numbers
            arrays = [make([resolve(n, sizes) for n in x.shape], numbers) for x in program.params]
            wanted = evaluate(program, *arrays, **sizes)
            operands = [fenced(array, at_end=True) for array in (*arrays, *constants)]
            outputs = [fenced(np.full_like(array, 99), at_end=True) for array in wanted]
            compiled.run_at([array.ctypes.data for array in (*operands, *outputs)], sizes)
            for got, want in zip(general(*operands, **sizes), outputs, strict=True):
                np.testing.assert_array_equal(got, want)
            for results in (outputs, evaluate(folded, *operands, **sizes)):
                for got, want in zip(results, wanted, strict=True):
                    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())
        return outputs

    return check


class RandomNetwork:
    """A few layers of every kind that a layout passes through. Its numbers stay small and whole."""

    def __init__(self, rng):
        self.rng, self.params = rng, []
        self.sizes = {"n": rng.randint(1, 3), "w": rng.randint(1, 21)}
        space = [rng.randint(1, 9) for _ in range(rng.choice([0, 1, 1, 1, 2]))]
        shape = rng.choice([1, 1, 2, dim("n")]), rng.choice([1, 3, 16, 20]), *space, rng.choice([5, 18, dim("w")])
        values = [self.conv(self.weights(shape, may_be_constant=False))]
        layers = [self.conv] * 3 + [self.scale, self.residual, self.pool, self.concat, self.resize, self.excite]
        for _ in range(rng.randint(1, 4)):
            values.append(rng.choice([*layers, self.shuffle, self.split, self.transposed])(values[-1]))
        x = values[-1]
        tokens = ops.transpose(ops.reshape(x, (*x.shape[:2], volume(x.shape[2:]))), (0, 2, 1))
        self.program = Program(self.params, [rng.choice([x, tokens]), rng.choice(values)])

    def weights(self, shape, may_be_constant=True):
        if may_be_constant and all(isinstance(n, int) for n in shape) and self.rng.random() < 0.5:
            return ops.data(whole_numbers(shape, np.random.default_rng(0)))
        self.params.append(param("float32", shape))
        return self.params[-1]

    def slide(self, extent):
        taps, dilation = self.rng.choice([1, 1, 2, 3, 3]), self.rng.choice([1, 1, 2])
        stride, before = self.rng.choice([1, 1, 2]) if isinstance(extent, int) else 1, self.rng.randint(0, taps - 1)
        return ops.Slide(taps, extent if stride == 1 else -(-extent // stride), stride, dilation, before)

    def conv(self, x):
        channels, slides = x.shape[1], [self.slide(extent) for extent in x.shape[2:]]
        groups = self.rng.choice([1, 1, 1, channels, 2 - channels % 2])
        count = channels if groups == channels > 1 else groups * self.rng.choice([2, 7, 16, 24, 100])
        filters = self.weights((count, channels // groups, *(slide.taps for slide in slides)))
        return ops.clamp(ops.convolve(x, filters, slides, groups), -9, 9)

    def transposed(self, x):
        taps = self.rng.choice([2, 3])
        slides = [ops.Slide(taps, n, 2, before=taps - 2) for n in x.shape[2:]]
        filters = self.weights((x.shape[1], 6, *[taps] * len(slides)))
        return self.scale(ops.convolve_transposed(x, filters, slides, [2 * n for n in x.shape[2:]]))

    def scale(self, x):
        return ops.clamp(x * self.weights((x.shape[1], *[1] * (len(x.shape) - 2))) + 1, -9, 9)

    def residual(self, x):
        return x + self.weights(x.shape)

    def pool(self, x):
        taps = self.rng.choice([3, 5])
        padded = ops.pad(x, [(taps // 2, taps // 2)] * (len(x.shape) - 2), -99)
        patches = ops.windows(padded, [ops.Slide(taps, n) for n in x.shape[2:]])
        return ops.reshape(ops.reduce("max", patches, range(len(x.shape), len(patches.shape))), x.shape)

    def concat(self, x):
        return ops.concat([x, self.rng.choice([-x, self.weights(x.shape)])], self.rng.randrange(len(x.shape)))

    def resize(self, x):
        axis = self.rng.randrange(1, len(x.shape))
        return ops.take(x, ops.iota(2 * x.shape[axis]) / 2, axis)

    def excite(self, x):
        axes = self.rng.choice([[1], range(2, len(x.shape))])
        return ops.clamp(x - ops.reduce(self.rng.choice(["add", "max"]), x, axes), -9, 9)

    def shuffle(self, x):
        (batch, channels, *space), half = x.shape, 2 - x.shape[1] % 2
        grouped = ops.reshape(x, (batch, half, channels // half, *space))
        return ops.reshape(ops.transpose(grouped, (0, 2, 1, *range(3, len(grouped.shape)))), x.shape)

    def split(self, x):
        return ops.narrow(x, 1, x.shape[1] // 3, x.shape[1] - x.shape[1] // 3)


@examples(6)
@given(seed=st.integers(0, 2**32))
def test_random_networks_with_channels_last_match_the_evaluator(check, channels_last, target, seed):
    made = RandomNetwork(random.Random(seed + target.vector_bytes))
    check(made.program, target, "", [made.sizes])


@examples(3)
@given(seed=st.integers(0, 2**32))
def test_threads_divide_random_networks(check, channels_last, team, seed):
    made = RandomNetwork(random.Random(seed))
    check(made.program, Target.host(), "", [made.sizes], team)


def convolution(batch, channels, count, space, padding=1, stride=1, is_constant=False, taps=3):
    lengths = [n + 2 * padding - taps + 1 for n in space]
    slides = [ops.Slide(taps, n if stride == 1 else -(-n // 2), stride, before=padding) for n in lengths]
    shapes = (batch, channels, *space), (count, channels, taps, taps), (count, 1, 1)
    image, filters, bias = params = [param("float32", shape) for shape in shapes]
    if is_constant:
        filters = ops.data(learnt_numbers(params.pop(1).shape, np.random.default_rng(1)))
    result = ops.convolve(image, filters, slides)
    return Program(params, [ops.apply("max", result + bias, 0), result])


@pytest.mark.parametrize("taps", [1, 5])
def test_deep_filters_are_summed_in_blocks(check, channels_last, target, taps):
    check(convolution(2, 300 // taps, 72, (9, 17), taps // 2, taps=taps), target, "Indirect")


def test_a_lone_pointwise_convolution_keeps_its_channels_first():
    program = convolution(1, 32, 32, (40, 40), padding=0, taps=1)
    assert fold(program, Target.host())[0] is program


@pytest.fixture(params=[(2, 1), (3, 1), (4, 1), (2, 2), (3, 2)], ids="tiles of {0[0]}, stride {0[1]}".format)
def stride(request, channels_last):
    """Every convolution that can take Winograd's way does, with one kind of tile."""
    side, stride = request.param
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(conv_costs, "_winograd_cost", lambda *_: -1e15)
        patch.setattr(conv_costs, "_SIDES", {stride: [side]})
        yield stride


@examples(1)
@given(seed=st.integers(0, 2**32))
def test_winograd_gives_the_convolution_up_to_rounding(check, stride, target, seed):
    rng = random.Random(f"{seed}{target.vector_bytes}{conv_costs._SIDES}")
    sizes, batch = rng.choice([(5, 19), (16, 24), (64, 20), (64, 112)]), rng.choice([1, 3, dim("n")])
    space = rng.choice([(7, 9), (22, 70), *[(dim("h"), dim("w"))] * (stride == 1)])
    program = convolution(batch, *sizes, space, rng.choice([1, 1, 0, 2]), stride, rng.random() < 0.4)
    all_sizes = [{"n": 1, "h": 3, "w": 5}, {"n": 2, "h": 13, "w": 66}] if program.size_names else [{}]
    check(program, target, "for @block", all_sizes, tolerance=1e-5)


def test_winograd_gives_the_same_bits_on_any_number_of_threads(check, stride, team):
    program, all_sizes = convolution(dim("n"), 32, 128, (14, 13), stride=stride), [{"n": 2}]
    alone, divided = (check(program, Target.host(), "for @block", all_sizes, pool, 1e-5) for pool in (None, team))
    assert np.array_equal(alone, divided)


def test_early_layers_of_a_deep_network_get_the_tiles_that_round_best():
    x, weights = params = [param("float32", shape) for shape in ((1, 64, 56, 56), (64, 64, 3, 3))]
    for _ in range(60):
        x = ops.convolve(x, weights, [ops.Slide(3, 56, before=1)] * 2)
    sides = re.findall(r"side=(\d)", str(fold(Program(params, [x]), Target.host())[0]))
    assert (sides[0], sides[-1]) == ("2", "4")


def run_both_ways(stride, change):
    """The result of a program that may take Winograd's way, and of one that cannot."""
    program = convolution(1, 12, 16, (12, 12), stride=stride)
    image, filters, _ = arrays = [learnt_numbers(x.shape, np.random.default_rng(0)) for x in program.params]
    change(image, filters)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(conv_costs, "_SIDES", {})
        direct, _ = fold(program, Target.host())
    return [compile_program(x)(*arrays)[1] for x in (fold(program, Target.host())[0], direct)]


UNSUITABLE = {
    "infinite pixel": lambda image, filters: image.put(300, np.inf),
    "NaN pixel": lambda image, filters: image.put(300, np.nan),
    "outlying pixel": lambda image, filters: image.put(300, -1e5),
    "infinite weight": lambda image, filters: filters.put(300, np.inf),
    "NaN weight": lambda image, filters: filters.put(300, np.nan),
    "a filter that counts": lambda image, filters: filters[5].fill(1),
    "masked taps": lambda image, filters: filters[:, :, 2].fill(0),
}


def test_only_ordinary_operands_take_winograds_way(stride):
    assert not np.array_equal(*run_both_ways(stride, lambda image, filters: None))
    for name, change in UNSUITABLE.items():
        np.testing.assert_array_equal(*run_both_ways(stride, change), name)


def test_a_window_of_zeros_gives_exactly_zero(stride):
    got, want = run_both_ways(stride, lambda image, filters: image[:, :, 3:8, 2:7].fill(0))
    assert (want == 0).any() and np.array_equal(got == 0, want == 0)


def branches(groups, stride, kinds, is_read_twice=False):
    """Convolutions of one image, each with its own scale and bias, added up. A kind is the taps along both axes."""
    params, total = [image := param("float32", (2, 6, 20 * stride, 30 * stride))], None
    for kind in kinds:
        scale, bias, filters = (param("float32", shape) for shape in ((6, 1, 1), (1, 1, 1), (6, 6 // groups, *kind)))
        slides = [ops.Slide(taps, n, stride, before=taps // 2) for taps, n in zip(kind, (20, 30), strict=False)]
        branch = (ops.convolve(image, filters, slides, groups) if kind else image) * scale + bias
        params, total = [*params, scale, bias, filters], branch if total is None else total + branch
    return Program(params, [ops.apply("max", total * scale, 0), *[branch] * is_read_twice])


def convolutions_in(program):
    return sum(value.op == "conv" for value in program.body)


@examples(12)
@given(
    groups=st.sampled_from([1, 2, 6]),
    stride=st.sampled_from([1, 2]),
    others=st.lists(st.sampled_from([(3, 3), (1, 1), (1, 3), (3, 1)]), min_size=1, max_size=3),
)
def test_branches_become_one_convolution(groups, stride, others):
    program = branches(groups, stride, [*[()] * (stride == 1), *others, (3, 3)])
    arrays = [whole_numbers(x.shape, np.random.default_rng(i)) for i, x in enumerate(program.params)]
    merged = merge_branches(program)
    assert convolutions_in(merged) == 1
    np.testing.assert_array_equal(evaluate(merged, *arrays), evaluate(program, *arrays))


def test_branches_stay_apart_if_one_is_read_elsewhere_or_none_covers_the_others():
    assert convolutions_in(merge_branches(branches(1, 1, [(3, 3), (3, 3)], is_read_twice=True))) == 2
    assert convolutions_in(merge_branches(branches(1, 1, [(1, 3), (3, 1)]))) == 2


@pytest.mark.parametrize("position", [0, 1, 3], ids=["pixel", "scale", "weight"])
def test_merged_branches_decline_an_infinity(position):
    program = branches(1, 1, [(3, 3), (1, 1)])
    arrays = [learnt_numbers(x.shape, np.random.default_rng(0)) for x in program.params]
    arrays[position].put(1, np.inf)
    with pytest.raises(CheckError):
        compile_program(merge_branches(program))(*arrays)
