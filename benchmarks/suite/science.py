"""Scientific machine learning: derivatives of a network are part of its loss."""

from __future__ import annotations

import math

import paddle
from bench import Jit, Workload, workload
from paddle import Tensor, nn


def derivative(y: Tensor, x: Tensor) -> Tensor:
    return paddle.grad(y, x, create_graph=True)[0]


class Burgers(nn.Layer):
    """A physics-informed network for u_t + u u_x = viscosity u_xx, u(x, 0) = -sin(pi x)."""

    def __init__(self, width: int = 32, depth: int = 4, viscosity: float = 0.01 / math.pi) -> None:
        super().__init__()
        self.viscosity = viscosity
        layers: list[nn.Layer] = []
        for inputs in [2] + [width] * (depth - 1):
            layers += [nn.Linear(inputs, width), nn.Tanh()]
        self.net = nn.Sequential(*layers, nn.Linear(width, 1))

    def solution(self, x: Tensor, t: Tensor) -> Tensor:
        return self.net(paddle.concat([x, t], axis=-1))

    def forward(self, x: Tensor, t: Tensor, x_initial: Tensor) -> dict[str, Tensor]:
        u = self.solution(x, t)
        u_x = derivative(u, x)
        residual = derivative(u, t) + u * u_x - self.viscosity * derivative(u_x, x)
        initial = self.solution(x_initial, paddle.zeros_like(x_initial))
        return {
            "equation": residual.square().mean(),
            "initial": (initial + paddle.sin(math.pi * x_initial)).square().mean(),
        }


@workload("models")
def pinn_train(jit: Jit) -> Workload:
    """Train on 1024 collocation points, with second derivatives through paddle.grad."""
    model = Burgers()
    optimizer = paddle.optimizer.Adam(1e-3, parameters=model.parameters())
    forward = jit(model)

    def step(x: Tensor, t: Tensor, x_initial: Tensor) -> dict[str, Tensor]:
        optimizer.clear_grad()
        x, t = x.detach(), t.detach()
        x.stop_gradient = t.stop_gradient = False
        losses = forward(x, t, x_initial)
        sum(losses.values()).backward()
        optimizer.step()
        return losses

    inputs = [(paddle.uniform([1024, 1]), paddle.rand([1024, 1]), paddle.uniform([128, 1])) for _ in range(3)]
    return Workload(step, inputs, model.state_dict())
