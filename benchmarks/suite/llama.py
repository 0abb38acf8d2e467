"""A LLaMA-style decoder: RMSNorm, rotary positions, SwiGLU and a key-value cache."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import paddle
import paddle.nn.functional as F
from bench import Jit, Workload, workload
from paddle import Tensor, nn

Cache = tuple[Tensor, Tensor]


@dataclass
class DecoderConfig:
    vocab_size: int = 256
    hidden_size: int = 64
    intermediate_size: int = 128
    num_heads: int = 4
    head_dim: int = 16
    num_layers: int = 2
    max_positions: int = 512
    norm_eps: float = 1e-6


class RMSNorm(nn.Layer):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.weight = self.create_parameter([config.hidden_size], default_initializer=nn.initializer.Uniform(0.8, 1.2))

    def forward(self, x: Tensor) -> Tensor:
        variance = x.astype("float32").pow(2).mean(axis=-1, keepdim=True)
        return (x * paddle.rsqrt(variance + self.eps)).astype(x.dtype) * self.weight


class Rotary(nn.Layer):
    """Rotates [batch, length, heads, head_dim] by each token's position."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        exponents = paddle.arange(0, config.head_dim, 2, dtype="float32") / config.head_dim
        positions = paddle.arange(config.max_positions, dtype="float32")
        angles = paddle.outer(positions, 10000.0**-exponents).tile([1, 2]).unsqueeze(1)
        self.register_buffer("cos", angles.cos(), persistable=False)
        self.register_buffer("sin", angles.sin(), persistable=False)

    def forward(self, x: Tensor, offset: int = 0) -> Tensor:
        end, half = offset + x.shape[1], x.shape[-1] // 2
        turned = paddle.concat([-x[..., half:], x[..., :half]], axis=-1)
        return x * self.cos[offset:end] + turned * self.sin[offset:end]


class Attention(nn.Layer):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        self.qkv = nn.Linear(config.hidden_size, 3 * config.hidden_size, bias_attr=False)
        self.out = nn.Linear(config.hidden_size, config.hidden_size, bias_attr=False)
        self.rotary = Rotary(config)

    def forward(self, x: Tensor, cache: Cache | None = None) -> tuple[Tensor, Cache]:
        batch, length, _ = x.shape
        past = 0 if cache is None else cache[0].shape[1]
        shape = [batch, length, self.config.num_heads, self.config.head_dim]
        q, k, v = (part.reshape(shape) for part in self.qkv(x).chunk(3, axis=-1))
        q, k = self.rotary(q, offset=past), self.rotary(k, offset=past)
        if cache is not None:
            k = paddle.concat([cache[0], k], axis=1)
            v = paddle.concat([cache[1], v], axis=1)
        scores = q.transpose([0, 2, 1, 3]) @ k.transpose([0, 2, 3, 1])
        scores = scores / math.sqrt(self.config.head_dim)
        if length > 1:
            scores = scores + paddle.triu(paddle.full([length, past + length], -1e9), past + 1)
        context = F.softmax(scores, axis=-1) @ v.transpose([0, 2, 1, 3])
        return self.out(context.transpose([0, 2, 1, 3]).reshape([batch, length, -1])), (k, v)


class SwiGLU(nn.Layer):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.gate = nn.Linear(config.hidden_size, config.intermediate_size, bias_attr=False)
        self.up = nn.Linear(config.hidden_size, config.intermediate_size, bias_attr=False)
        self.down = nn.Linear(config.intermediate_size, config.hidden_size, bias_attr=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class DecoderLayer(nn.Layer):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.attention_norm, self.attention = RMSNorm(config), Attention(config)
        self.mlp_norm, self.mlp = RMSNorm(config), SwiGLU(config)

    def forward(self, x: Tensor, **kwargs: Any) -> tuple[Tensor, Cache]:
        attended, cache = self.attention(self.attention_norm(x), **kwargs)
        x = x + attended
        return x + self.mlp(self.mlp_norm(x)), cache


class Decoder(nn.Layer):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.LayerList(DecoderLayer(config) for _ in range(config.num_layers))
        self.norm = RMSNorm(config)
        self.head = nn.Linear(config.hidden_size, config.vocab_size, bias_attr=False)

    def forward(self, tokens: Tensor, caches: list[Cache] | None = None) -> dict[str, Any]:
        x = self.embedding(tokens)
        updated = []
        for index, layer in enumerate(self.layers):
            x, cache = layer(x, cache=caches[index] if caches else None)
            updated.append(cache)
        return {"logits": self.head(self.norm(x[:, -1])), "caches": updated}


@workload("overhead")
def llama_decode(jit: Jit) -> Workload:
    """Greedily generate 12 tokens; prompt lengths vary and the cache grows on every call."""
    config = DecoderConfig()
    model = Decoder(config)
    model.eval()
    forward = jit(model)

    @paddle.no_grad()
    def generate(tokens: Tensor) -> tuple[Tensor, dict[str, Any]]:
        caches, generated = None, []
        for _ in range(12):
            output = forward(tokens, caches=caches)
            tokens, caches = output["logits"].argmax(axis=-1, keepdim=True), output["caches"]
            generated.append(tokens)
        return paddle.concat(generated, axis=1), output

    inputs = [(paddle.randint(0, config.vocab_size, [1, length]),) for length in (5, 14, 23, 9)]
    return Workload(generate, inputs, model.state_dict())


class BlockWithoutMatmuls(nn.Layer):
    """The memory-bound parts of a decoder layer, with the projections' results passed in."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        self.norm, self.rotary = RMSNorm(config), Rotary(config)

    def forward(self, x: Tensor, residual: Tensor, qk: Tensor, gate_up: Tensor) -> dict[str, Tensor]:
        residual = residual + x
        shape = [0, 0, self.config.num_heads, self.config.head_dim]
        q, k = (self.rotary(part.reshape(shape)) for part in qk.chunk(2, axis=-1))
        gate, up = gate_up.chunk(2, axis=-1)
        return {
            "residual": residual,
            "normed": self.norm(residual),
            "query": q,
            "key": k,
            "activation": F.silu(gate) * up,
        }


@workload("fusion")
def rmsnorm_rope_swiglu(jit: Jit) -> Workload:
    """Residual add, RMSNorm, rotary positions and SwiGLU over a 2 x 256-token prompt."""
    config = DecoderConfig(hidden_size=512, intermediate_size=1376, num_heads=8, head_dim=64)
    model = BlockWithoutMatmuls(config)
    model.eval()
    hidden = config.hidden_size
    widths = (hidden, hidden, 2 * hidden, 2 * config.intermediate_size)
    inputs = [tuple(paddle.randn([2, 256, width]) for width in widths) for _ in range(3)]
    return Workload(paddle.no_grad()(jit(model)), inputs, model.state_dict())
