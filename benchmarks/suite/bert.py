"""A BERT-tiny text classifier on paddle.nn.TransformerEncoder, fed batches of varying length."""

from __future__ import annotations

from dataclasses import dataclass

import paddle
import paddle.nn.functional as F
from bench import Jit, Workload, workload
from paddle import Tensor, nn


@dataclass
class BertConfig:
    vocab_size: int = 2000
    hidden_size: int = 128
    num_layers: int = 2
    num_heads: int = 2
    intermediate_size: int = 512
    max_positions: int = 128
    num_labels: int = 4
    pad_id: int = 0
    dropout: float = 0.0  # results are compared with eager's, so nothing may be random


class BertClassifier(nn.Layer):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = config
        self.words = nn.Embedding(config.vocab_size, config.hidden_size, padding_idx=config.pad_id)
        self.positions = nn.Embedding(config.max_positions, config.hidden_size)
        self.segments = nn.Embedding(2, config.hidden_size)
        self.norm = nn.LayerNorm(config.hidden_size)
        layer = nn.TransformerEncoderLayer(
            config.hidden_size,
            config.num_heads,
            config.intermediate_size,
            dropout=config.dropout,
            activation="gelu",
        )
        self.encoder = nn.TransformerEncoder(layer, config.num_layers)
        self.pooler = nn.Linear(config.hidden_size, config.hidden_size)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)

    def forward(
        self, input_ids: Tensor, segment_ids: Tensor | None = None, labels: Tensor | None = None
    ) -> dict[str, Tensor]:
        if segment_ids is None:
            segment_ids = paddle.zeros_like(input_ids)
        positions = paddle.arange(input_ids.shape[1]).unsqueeze(0)
        x = self.words(input_ids) + self.positions(positions) + self.segments(segment_ids)
        mask = (input_ids == self.config.pad_id).astype(x.dtype).unsqueeze([1, 2]) * -1e4
        hidden = self.encoder(self.norm(x), src_mask=mask)
        pooled = paddle.tanh(self.pooler(hidden[:, 0]))
        outputs = {"pooled": pooled, "logits": self.classifier(pooled)}
        if labels is not None:
            outputs["loss"] = F.cross_entropy(outputs["logits"], labels)
        return outputs


def padded_batch(config: BertConfig, batch: int, length: int) -> Tensor:
    tokens = paddle.randint(1, config.vocab_size, [batch, length])
    lengths = paddle.randint(length // 2, length + 1, [batch, 1])
    return tokens * (paddle.arange(length) < lengths).astype("int64")


@workload("models")
def bert_infer(jit: Jit) -> Workload:
    """Classify two sentences at a time, at twelve different lengths."""
    config = BertConfig()
    model = BertClassifier(config)
    model.eval()
    lengths = (24, 61, 16, 97, 33, 48, 11, 128, 40, 75, 19, 54)
    inputs = [(padded_batch(config, 2, length),) for length in lengths]
    return Workload(paddle.no_grad()(jit(model)), inputs, model.state_dict())


@workload("models")
def bert_train(jit: Jit) -> Workload:
    """Fine-tune with AdamW on batches of four, at four different lengths."""
    config = BertConfig()
    model = BertClassifier(config)
    optimizer = paddle.optimizer.AdamW(1e-4, parameters=model.parameters())
    forward = jit(model)

    def step(input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        optimizer.clear_grad()
        outputs = forward(input_ids, labels=labels)
        outputs["loss"].backward()
        optimizer.step()
        return outputs

    inputs = [
        (padded_batch(config, 4, length), paddle.randint(0, config.num_labels, [4])) for length in (32, 57, 21, 44)
    ]
    return Workload(step, inputs, model.state_dict())
