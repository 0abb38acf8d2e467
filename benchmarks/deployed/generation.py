"""The libraries' own `generate`, with its loop, logit processors and stopping test, as users call it."""

from __future__ import annotations

from typing import Any

import paddle
from bench import Jit, Workload, workload
from paddle import Tensor
from thirdparty import paddlenlp, paddlex


@workload("models")
def generate_ocr_vl(jit: Jit) -> Workload:
    """PaddleOCR-VL reads lines of three widths. Its widths are the published ones; it has a sixth of the layers."""
    family = paddlex("doc_vlm", "paddleocr_vl._paddleocr_vl")
    vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 4, "num_attention_heads": 16}
    config = family.PaddleOCRVLConfig(
        vocab_size=20000,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=3,
        num_attention_heads=16,
        num_key_value_heads=2,
        rope_scaling={"mrope_section": [16, 24, 24], "rope_type": "default", "type": "default"},
        image_token_id=19990,
        video_token_id=19991,
        vision_start_token_id=19992,
        vision_config={**vision, "image_size": 384},
    )
    model = family.PaddleOCRVLForConditionalGeneration(config)
    model.eval()
    generate = jit(model.generate)

    def line(columns: int) -> tuple[dict[str, Tensor]]:
        """An image of 4 x `columns` patches, in a prompt."""
        tokens = paddle.to_tensor([[1, 57, 19992, *[19990] * columns, 93, 412, 8]])
        pixels, grid = paddle.randn([4 * columns, 3, 14, 14]), paddle.to_tensor([[1, 4, columns]])
        mask = paddle.ones_like(tokens)
        return ({"input_ids": tokens, "attention_mask": mask, "pixel_values": pixels, "image_grid_thw": grid},)

    return Workload(
        lambda inputs: generate(inputs, max_new_tokens=16), [line(8), line(14), line(20)], model.state_dict()
    )


@workload("models")
def generate_sampling(jit: Jit) -> Workload:
    """A Llama of 25 million weights samples 24 tokens for two prompts, with top-k, top-p and a repetition penalty."""
    family = paddlenlp("llama")
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 8, "num_attention_heads": 6}
    model = family.LlamaForCausalLM(family.LlamaConfig(vocab_size=16000, **sizes))
    model.eval()
    generate = jit(model.generate)
    options = {"decode_strategy": "sampling", "top_k": 20, "top_p": 0.9, "temperature": 0.7, "repetition_penalty": 1.2}

    def step(prompts: Tensor) -> Any:
        paddle.seed(1)
        return generate(prompts, attention_mask=paddle.ones_like(prompts), max_new_tokens=24, use_cache=True, **options)

    return Workload(step, [(paddle.randint(3, 16000, [2, n]),) for n in (9, 21)], model.state_dict())
