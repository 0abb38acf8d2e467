"""Fine-tuning at full size, written as people write it: only the model is translated."""

from __future__ import annotations

from typing import Any

import paddle
from bench import Jit, Workload, workload
from paddle import Tensor, nn
from thirdparty import paddlenlp


def gradients(model: nn.Layer, jit: Jit, inputs: list[Any], tolerance: float = 1e-3) -> Workload:
    forward = jit(model)

    def step(x: Tensor, labels: Tensor) -> Tensor:
        paddle.seed(1)
        model.clear_gradients()
        loss = nn.functional.cross_entropy(forward(x), labels)
        loss.backward()
        return loss

    return Workload(step, inputs, model.state_dict(), grad_tolerance=tolerance)


@workload("models")
def train_ernie_medium(jit: Jit) -> Workload:
    """ERNIE 3.0 medium learns to tag tokens, with dropout, on batches of two lengths."""
    ernie = paddlenlp("ernie")
    model = ernie.ErnieForTokenClassification(ernie.ErnieConfig(vocab_size=40000, num_hidden_layers=6, num_labels=9))
    batches = [(paddle.randint(3, 40000, [4, n]), paddle.randint(0, 9, [4, n])) for n in (48, 64)]
    return gradients(model, jit, batches)


@workload("models")
def train_resnet18(jit: Jit) -> Workload:
    """Eight images of 160 x 160. A ReLU that rounding flips moves the gradients, hence the tolerance."""
    batch = paddle.randn([8, 3, 160, 160]), paddle.randint(0, 10, [8])
    return gradients(paddle.vision.models.resnet18(num_classes=10), jit, [batch], tolerance=2e-2)


@workload("models")
def train_bilstm(jit: Jit) -> Workload:
    """A tagger on `nn.LSTM`."""

    class Tagger(nn.Layer):
        def __init__(self) -> None:
            super().__init__()
            self.words, self.tags = nn.Embedding(5000, 128), nn.Linear(256, 20)
            self.lstm = nn.LSTM(128, 128, num_layers=2, direction="bidirect")

        def forward(self, tokens: Tensor) -> Tensor:
            return self.tags(self.lstm(self.words(tokens))[0])

    return gradients(
        Tagger(), jit, [(paddle.randint(0, 5000, [16, n]), paddle.randint(0, 20, [16, n])) for n in (30, 45)]
    )
