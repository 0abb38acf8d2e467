"""Ten more published models, for which nothing has been tuned."""

from __future__ import annotations

from typing import Any

import paddle
from bench import Jit, Workload, workload
from paddle import nn
from thirdparty import calibrate, load, paddlenlp

SMALL = {"vocab_size": 1000, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}


def on_sentences(model: nn.Layer, jit: Jit, **options: Any) -> Workload:
    model.eval()
    forward = jit(model)
    inputs = [(paddle.randint(3, 1000, [1, length]),) for length in (16, 40, 27)]
    return Workload(paddle.no_grad()(lambda tokens: forward(tokens, **options)), inputs, model.state_dict())


def on_images(
    model: nn.Layer, jit: Jit, wrap: Any = lambda image: image, widths: tuple[int, ...] = (128, 96, 160)
) -> Workload:
    calibrate(model, wrap(paddle.randn([4, 3, 96, widths[0]])))
    inputs = [(wrap(paddle.randn([1, 3, 96, width])),) for width in widths]
    return Workload(paddle.no_grad()(jit(model)), inputs, model.state_dict())


@workload("models")
def more_bert(jit: Jit) -> Workload:
    bert = paddlenlp("bert")
    return on_sentences(bert.BertForQuestionAnswering(bert.BertConfig(**SMALL, intermediate_size=256)), jit)


@workload("models")
def more_gpt(jit: Jit) -> Workload:
    gpt = paddlenlp("gpt")
    return on_sentences(gpt.GPTModel(gpt.GPTConfig(**SMALL, intermediate_size=256)), jit)


@workload("models")
def more_t5(jit: Jit) -> Workload:
    t5 = paddlenlp("t5")
    config = t5.T5Config(vocab_size=1000, d_model=128, d_kv=32, d_ff=256, num_layers=2, num_heads=4)
    return on_sentences(t5.T5Model(config), jit, decoder_input_ids=paddle.randint(3, 1000, [1, 9]), use_cache=False)


@workload("models")
def more_albert(jit: Jit) -> Workload:
    albert = paddlenlp("albert")
    return on_sentences(albert.AlbertModel(albert.AlbertConfig(**SMALL, intermediate_size=256)), jit)


@workload("models")
def more_bisenet(jit: Jit) -> Workload:
    return on_images(load("paddleseg.models", "paddleseg").BiSeNetV2(19), jit)


@workload("models")
def more_fast_scnn(jit: Jit) -> Workload:
    return on_images(load("paddleseg.models", "paddleseg").FastSCNN(19), jit)


@workload("models")
def more_segformer(jit: Jit) -> Workload:
    models = load("paddleseg.models", "paddleseg")
    return on_images(models.SegFormer(19, models.backbones.MixVisionTransformer_B0(), 64), jit)


@workload("models")
def more_lcnet(jit: Jit) -> Workload:
    det = load("ppdet.modeling", "ppdet", "ppdet.data")
    return on_images(det.LCNet(scale=0.75), jit, lambda image: {"image": image})


@workload("models")
def more_swin(jit: Jit) -> Workload:
    det = load("ppdet.modeling", "ppdet", "ppdet.data")
    model = det.SwinTransformer(embed_dim=32, depths=[2, 2, 2, 2], num_heads=[1, 2, 4, 8], drop_path_rate=0.0)
    return on_images(model, jit, lambda image: {"image": image})


@workload("models")
def more_deeponet(jit: Jit) -> Workload:
    ppsci = load("ppsci", "ppsci", "ppsci.arch", "ppsci.utils")
    ppsci.arch.Arch = load("ppsci.arch.base").Arch
    model = load("ppsci.arch.deeponet").DeepONet("u", "y", "G", 100, 40, 2, 2, 40, 40)
    model.eval()
    inputs = [({"u": paddle.randn([rows, 100]), "y": paddle.randn([rows, 1])},) for rows in (16, 64, 32)]
    return Workload(paddle.no_grad()(jit(model)), inputs, model.state_dict())
