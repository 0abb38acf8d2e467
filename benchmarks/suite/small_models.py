"""Small networks whose time goes to Python and operator dispatch rather than arithmetic."""

from __future__ import annotations

from dataclasses import dataclass

import paddle
import paddle.nn.functional as F
from bench import Jit, Workload, workload
from paddle import Tensor, nn


class MLP(nn.Layer):
    def __init__(self, *sizes: int, activation: type[nn.Layer] = nn.ReLU) -> None:
        super().__init__()
        self.hidden = nn.LayerList(nn.Linear(a, b) for a, b in zip(sizes[:-2], sizes[1:-1]))
        self.activation = activation()
        self.head = nn.Linear(sizes[-2], sizes[-1])

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.hidden:
            x = self.activation(layer(x))
        return self.head(x)


@workload("overhead")
def mlp_infer(jit: Jit) -> Workload:
    """Score one row of tabular features."""
    model = nn.Sequential(nn.LayerNorm(32), MLP(32, 64, 64, 64, 64, 64, 10), nn.Softmax())
    model.eval()
    inputs = [(paddle.randn([1, 32]),) for _ in range(8)]
    return Workload(paddle.no_grad()(jit(model)), inputs, model.state_dict())


@workload("overhead")
def mlp_train(jit: Jit) -> Workload:
    """A training step: forward and loss are compiled, backward and the optimizer follow."""
    model = MLP(32, 64, 64, 64, 10)
    optimizer = paddle.optimizer.Momentum(0.01, parameters=model.parameters())

    @jit
    def forward(x: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = model(x)
        accuracy = (logits.argmax(axis=-1) == labels).astype("float32").mean()
        return {"loss": F.cross_entropy(logits, labels), "accuracy": accuracy}

    def step(x: Tensor, labels: Tensor) -> dict[str, Tensor]:
        optimizer.clear_grad()
        metrics = forward(x, labels)
        metrics["loss"].backward()
        optimizer.step()
        return metrics

    inputs = [(paddle.randn([16, 32]), paddle.randint(0, 10, [16])) for _ in range(8)]
    return Workload(step, inputs, model.state_dict())


@workload("overhead")
def mlp_whole_step(jit: Jit) -> Workload:
    """A training step compiled as one: forward, loss, backward and AdamW."""
    model = MLP(32, 64, 64, 64, 10, activation=nn.Tanh)
    optimizer = paddle.optimizer.AdamW(0.01, parameters=model.parameters())

    def step(x: Tensor, labels: Tensor) -> Tensor:
        loss = F.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
        return loss

    inputs = [(paddle.randn([16, 32]), paddle.randint(0, 10, [16])) for _ in range(8)]
    for batch in inputs:  # creates the optimizer's moments, so that they can be checked too
        step(*batch)
    return Workload(jit(step), inputs, {**model.state_dict(), **optimizer.state_dict()})


class LSTMCell(nn.Layer):
    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.input_gates = nn.Linear(input_size, 4 * hidden_size)
        self.hidden_gates = nn.Linear(hidden_size, 4 * hidden_size, bias_attr=False)

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        h, c = state
        i, f, g, o = paddle.chunk(self.input_gates(x) + self.hidden_gates(h), 4, axis=-1)
        c = F.sigmoid(f + 1.0) * c + F.sigmoid(i) * paddle.tanh(g)
        return F.sigmoid(o) * paddle.tanh(c), c


class Forecaster(nn.Layer):
    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.cell = LSTMCell(input_size, hidden_size)
        self.head = nn.Linear(hidden_size, 1)

    def forward(self, series: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        batch, length, _ = series.shape
        state = (paddle.zeros([batch, self.hidden_size]), paddle.zeros([batch, self.hidden_size]))
        outputs = []
        for t in range(length):
            state = self.cell(series[:, t], state)
            outputs.append(state[0])
        return self.head(paddle.stack(outputs, axis=1)).squeeze(-1), state


@workload("overhead")
def lstm_loop(jit: Jit) -> Workload:
    """A hand-written LSTM stepped over 24 time points by a Python loop."""
    model = Forecaster(16, 32)
    model.eval()
    inputs = [(paddle.randn([4, 24, 16]),) for _ in range(4)]
    return Workload(paddle.no_grad()(jit(model)), inputs, model.state_dict())


class Policy(nn.Layer):
    """An actor-critic that hands over to a cautious controller when a sensor is out of range."""

    def __init__(self, observations: int, actions: int, limit: float = 4.0) -> None:
        super().__init__()
        self.limit = limit
        self.register_buffer("mean", 0.1 * paddle.randn([observations]))
        self.register_buffer("variance", paddle.uniform([observations], min=0.8, max=1.2))
        self.trunk = MLP(observations, 64, 64, activation=nn.Tanh)
        self.actor = MLP(64, 64, actions, activation=nn.Tanh)
        self.recovery = MLP(64, 32, actions, activation=nn.Tanh)
        self.critic = nn.Linear(64, 1)

    def forward(self, observation: Tensor, *, temperature: float = 1.0) -> dict[str, Tensor | int]:
        x = (observation - self.mean) / paddle.sqrt(self.variance + 1e-8)
        features = paddle.tanh(self.trunk(x.clip(-self.limit, self.limit)))
        if x.abs().max() > self.limit:
            logits = self.recovery(features)
        else:
            logits = self.actor(features) / temperature
        log_probs = F.log_softmax(logits, axis=-1)
        entropy = -(log_probs.exp() * log_probs).sum(axis=-1)
        value = self.critic(features).squeeze(-1)
        action = log_probs.argmax(axis=-1).item()
        return {
            "action": action,
            "log_prob": log_probs[:, action],
            "entropy": entropy,
            "value": value,
        }


@workload("overhead")
def policy_step(jit: Jit) -> Workload:
    """One reinforcement-learning action: a branch on a tensor's value, then .item()."""
    model = Policy(24, 6)
    model.eval()
    act = jit(model)

    @paddle.no_grad()
    def step(observation: Tensor) -> dict[str, Tensor | int]:
        return act(observation, temperature=0.7)

    inputs = [(paddle.randn([1, 24]) * (5.0 if i % 4 == 3 else 0.8),) for i in range(8)]
    return Workload(step, inputs, model.state_dict())


@dataclass
class DeepFMConfig:
    vocabularies: dict[str, int]
    dense_features: int = 13
    embedding_size: int = 8
    hidden_sizes: tuple[int, ...] = (64, 32)


class DeepFM(nn.Layer):
    def __init__(self, config: DeepFMConfig) -> None:
        super().__init__()
        self.config = config
        fields = config.vocabularies.items()
        self.biases = nn.LayerDict({name: nn.Embedding(size, 1) for name, size in fields})
        self.factors = nn.LayerDict({name: nn.Embedding(size, config.embedding_size) for name, size in fields})
        self.dense = nn.Linear(config.dense_features, 1)
        width = len(fields) * config.embedding_size + config.dense_features
        self.deep = MLP(width, *config.hidden_sizes, 1)

    def forward(self, sparse: dict[str, Tensor], dense: Tensor) -> dict[str, Tensor]:
        dense = paddle.log1p(dense)
        linear = self.dense(dense) + sum(self.biases[name](ids) for name, ids in sparse.items())
        factors = paddle.stack([self.factors[name](sparse[name]) for name in self.config.vocabularies], axis=1)
        pairs = factors.sum(axis=1).square() - factors.square().sum(axis=1)
        deep = self.deep(paddle.concat([factors.flatten(1), dense], axis=-1))
        logit = linear + 0.5 * pairs.sum(axis=-1, keepdim=True) + deep
        return {"logit": logit, "click": F.sigmoid(logit)}


@workload("overhead")
def deepfm(jit: Jit) -> Workload:
    """Rank 16 candidates with a recommender that has 26 categorical fields."""
    config = DeepFMConfig({f"field_{i}": 50 + 40 * i for i in range(26)})
    model = DeepFM(config)
    model.eval()
    inputs = [
        (
            {name: paddle.randint(0, size, [16]) for name, size in config.vocabularies.items()},
            10 * paddle.rand([16, config.dense_features]),
        )
        for _ in range(4)
    ]
    return Workload(paddle.no_grad()(jit(model)), inputs, model.state_dict())
