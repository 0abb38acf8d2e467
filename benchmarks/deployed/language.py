"""PaddleNLP's Llama, unmodified, with the shape of SmolLM2-135M and random weights."""

from __future__ import annotations

from typing import Any

import paddle
from bench import Jit, Workload, workload
from paddle import Tensor, nn
from thirdparty import paddlenlp

SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 4096,
}
NEW_TOKENS = 8


def llama() -> Any:
    family = paddlenlp("llama")
    model = family.LlamaForCausalLM(family.LlamaConfig(**SHAPE))
    model.eval()
    return model


def decode(jit: Jit, context: int) -> Workload:
    """NEW_TOKENS steps, each on the cache that the one before returned."""
    model = llama()
    forward = jit(model)

    @paddle.no_grad()
    def step(tokens: Tensor, past: Any) -> list[Tensor]:
        logits = []
        for token in tokens:
            position = paddle.to_tensor([[past[0][0].shape[1]]])
            output = forward(token, position_ids=position, past_key_values=past, use_cache=True, return_dict=True)
            past = output.past_key_values
            logits.append(output.logits)
        return [*logits, *past[-1]]

    past = tuple(tuple(paddle.randn([1, context, 3, 64]) for _ in "kv") for _ in model.llama.layers)
    return Workload(step, [(paddle.randint(3, 49152, [NEW_TOKENS, 1, 1]), past)], model.state_dict())


@workload("models")
def llm_decode(jit: Jit) -> Workload:
    """After 64 tokens: reading the weights is the limit."""
    return decode(jit, 64)


@workload("models")
def llm_decode_long(jit: Jit) -> Workload:
    """After 2,048 tokens: the cache is a sixth of what must be read."""
    return decode(jit, 2048)


@workload("models")
def llm_prompt(jit: Jit) -> Workload:
    """Read a prompt of 512 tokens, up to the scores of the next one."""

    class Reader(nn.Layer):
        def __init__(self) -> None:
            super().__init__()
            self.model = llama()

        def forward(self, tokens: Tensor) -> list[Tensor]:
            output = self.model(tokens, use_cache=True, return_dict=True)
            return [output.logits[:, -1], *(x for pair in output.past_key_values for x in pair)]

    model = Reader()
    return Workload(paddle.no_grad()(jit(model)), [(paddle.randint(3, 49152, [1, 512]),)], model.state_dict())
