"""Train a small classifier twice from one seed, eagerly and translated, and compare the losses and the times."""

import argparse
import time
from collections.abc import Callable

import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

import sot

FEATURES, WIDTH, CLASSES, BATCH = 32, 64, 10, 256
WARM_UP = 3  # the first call creates the optimizer's state, the second is traced, and the third is compiled

Step = Callable[[Tensor, Tensor], Tensor]


class Block(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(self.norm(x))))


def train(wrap: Callable[[Step], Step], steps: int) -> tuple[list[float], float, float]:
    """The loss at each step, the seconds that the warm-up took, and the seconds for the rest."""
    paddle.seed(0)
    teacher = paddle.randn([FEATURES, CLASSES])
    batches = [paddle.randn([BATCH, FEATURES]) for _ in range(steps)]
    data = [(x, (paddle.sin(x) @ teacher).argmax(axis=-1)) for x in batches]
    model = nn.Sequential(nn.Linear(FEATURES, WIDTH), Block(), Block(), nn.Linear(WIDTH, CLASSES))
    schedule = paddle.optimizer.lr.CosineAnnealingDecay(0.003, steps)
    optimizer = paddle.optimizer.AdamW(schedule, parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1.0))

    @wrap
    def step(x: Tensor, labels: Tensor) -> Tensor:
        loss = F.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    losses, clock = [], [time.perf_counter()]
    for x, labels in data:
        losses.append(step(x, labels).item())
        schedule.step()
        clock.append(time.perf_counter())
    return losses, clock[WARM_UP] - clock[0], clock[-1] - clock[WARM_UP]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps = max(parser.parse_args().steps, WARM_UP + 1)
    runs = {"eager": train(lambda function: function, steps), "sot": train(sot.symbolic_translate, steps)}

    print(f"{'step':>6} {'eager':>9} {'sot':>9}")
    for step in sorted({*range(0, steps, max(steps // 10, 1)), steps - 1}):
        print(f"{step:6} {runs['eager'][0][step]:9.5f} {runs['sot'][0][step]:9.5f}")
    for name, (_, warm_up, rest) in runs.items():
        print(f"{name}: {rest / (steps - WARM_UP) * 1e3:.2f} ms a step, after {warm_up:.2f} s for the first {WARM_UP}")


if __name__ == "__main__":
    main()
