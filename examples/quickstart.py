"""Compile a small model, then compare its speed and its result with eager Paddle's."""

import timeit

import paddle
from paddle import nn

import sot


def microseconds_per_call(model: nn.Layer, x: paddle.Tensor, calls: int = 200) -> float:
    """The best of several rounds, which is the one that other processes disturbed least."""
    return min(timeit.repeat(lambda: model(x), number=calls, repeat=10)) / calls * 1e6


def main() -> None:
    paddle.seed(0)
    model = nn.Sequential(
        nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10), nn.Softmax()
    )
    model.eval()
    x = paddle.randn([4, 32])

    fast = sot.symbolic_translate(model)

    with paddle.no_grad():
        for _ in range(3):  # the first call translates, and the second compiles
            result = fast(x)
        difference = float((result - model(x)).abs().max())
        eager, compiled = microseconds_per_call(model, x), microseconds_per_call(fast, x)

    print(f"eager:      {eager:.1f} us a call")
    print(f"sot:        {compiled:.1f} us a call")
    print(f"speed-up:   {eager / compiled:.1f}x")
    print(f"difference: {difference:.1e} at most")
    if not difference < 1e-5 or sot.stats().internal_errors:
        raise SystemExit(f"This should not happen, please report it: {sot.stats()}")


if __name__ == "__main__":
    main()
