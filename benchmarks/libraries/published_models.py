"""Models from PaddleNLP, PaddleSeg, PaddleDetection and PaddleScience, unmodified, with random weights."""

from __future__ import annotations

from typing import Any

import paddle
from bench import Jit, Workload, workload
from paddle import Tensor
from thirdparty import calibrate, load, paddlenlp

SMALL = {"vocab_size": 1000, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}


@workload("models")
def nlp_ernie(jit: Jit) -> Workload:
    """Classify sentences of four lengths."""
    ernie = paddlenlp("ernie")
    config = ernie.ErnieConfig(**SMALL, intermediate_size=512, num_labels=2)
    model = ernie.ErnieForSequenceClassification(config)
    model.eval()
    forward = jit(model)
    inputs = [(paddle.randint(3, 1000, [1, length]),) for length in (16, 40, 27, 64)]
    step = paddle.no_grad()(lambda tokens: forward(tokens, return_dict=True).logits)
    return Workload(step, inputs, model.state_dict())


@workload("models")
def nlp_llama_decode(jit: Jit) -> Workload:
    """Generate eight tokens greedily."""
    llama = paddlenlp("llama")
    model = llama.LlamaForCausalLM(llama.LlamaConfig(**SMALL, intermediate_size=256))
    model.eval()
    forward = jit(model)

    @paddle.no_grad()
    def step(tokens: Tensor) -> Tensor:
        past = None
        for _ in range(8):
            start = 0 if past is None else past[0][0].shape[1]
            positions = paddle.arange(start, start + tokens.shape[1]).unsqueeze(0)
            output = forward(tokens, position_ids=positions, past_key_values=past, use_cache=True, return_dict=True)
            past, tokens = output.past_key_values, output.logits[:, -1].argmax(-1, keepdim=True)
        return output.logits

    inputs = [(paddle.randint(3, 1000, [1, length]),) for length in (7, 16, 11)]
    return Workload(step, inputs, model.state_dict())


@workload("models")
def nlp_llama_recompute(jit: Jit) -> Workload:
    """Forward and backward with activation recomputation."""
    llama = paddlenlp("llama")
    config = llama.LlamaConfig(**SMALL, intermediate_size=256, recompute=True, use_cache=False)
    model = llama.LlamaForCausalLM(config)
    model.llama.enable_recompute = True
    forward = jit(model)

    def step(tokens: Tensor) -> Tensor:
        model.clear_gradients()
        loss = forward(tokens, labels=tokens, return_dict=True).loss
        loss.backward()
        return loss

    return Workload(step, [(paddle.randint(3, 1000, [2, 32]),) for _ in range(2)], model.state_dict())


@workload("models")
def seg_pp_liteseg(jit: Jit) -> Workload:
    """Segment images of three widths."""
    models = load("paddleseg.models", "paddleseg")
    model = models.PPLiteSeg(19, models.backbones.STDC1(), arm_out_chs=[32, 64, 128], seg_head_inter_chs=[32, 64, 64])
    calibrate(model, paddle.randn([8, 3, 128, 192]))
    inputs = [(paddle.randn([1, 3, 128, width]),) for width in (256, 192, 128)]
    return Workload(paddle.no_grad()(jit(model)), inputs, model.state_dict())


@workload("models")
def det_pp_yoloe_train(jit: Jit) -> Workload:
    """A detector's loss and gradients, with label assignment and a varying number of boxes."""
    det = load("ppdet.modeling", "ppdet", "ppdet.data")
    scale = {"width_mult": 0.25, "depth_mult": 0.33}
    backbone = det.CSPResNet(use_large_stem=True, **scale)
    neck = det.CustomCSPPAN([s.channels for s in backbone.out_shape], [768, 384, 192], act="swish", spp=True, **scale)
    head = det.PPYOLOEHead(
        [s.channels for s in neck.out_shape],
        num_classes=20,
        static_assigner=det.ATSSAssigner(num_classes=20),
        assigner=det.TaskAlignedAssigner(),
        nms=det.layers.MultiClassNMS(),
    )
    model = det.YOLOv3(backbone, neck, head, post_process=None)
    forward = jit(model)

    def batch(boxes: int) -> tuple[dict[str, Any]]:
        corner = paddle.rand([2, boxes, 2]) * 60
        size = 20 + paddle.rand([2, boxes, 2]) * 40
        return (
            {
                "image": paddle.randn([2, 3, 128, 128]),
                "gt_class": paddle.randint(0, 20, [2, boxes, 1]),
                "gt_bbox": paddle.concat([corner, corner + size], axis=-1),
                "pad_gt_mask": paddle.ones([2, boxes, 1]),
                "epoch_id": 10,
            },
        )

    def step(data: dict[str, Any]) -> Tensor:
        model.clear_gradients()
        loss = forward(data)["loss"]
        loss.backward()
        return loss

    return Workload(step, [batch(3), batch(5), batch(4)], model.state_dict(), grad_tolerance=1e-2)


@workload("models")
def sci_navier_stokes(jit: Jit) -> Workload:
    """Residuals of the Navier-Stokes equations, from SymPy expressions, and their gradients."""
    ppsci = load("ppsci", "ppsci", "ppsci.arch", "ppsci.utils", "ppsci.equation", "ppsci.equation.pde")
    ppsci.arch.Arch = load("ppsci.arch.base").Arch
    ppsci.arch.ModelList = load("ppsci.arch.model_list").ModelList
    ppsci.equation.DETACH_FUNC_NAME = "detach"
    ppsci.equation.PDE = load("ppsci.equation.pde.base").PDE
    autodiff, symbolic = load("ppsci.autodiff"), load("ppsci.utils.symbolic")
    model = load("ppsci.arch.mlp").MLP(("x", "y"), ("u", "v", "p"), 4, 32, "tanh")
    equations = load("ppsci.equation.pde.navier_stokes").NavierStokes(0.01, 1.0, 2, False).equations
    residuals = [symbolic.lambdify(equation, model) for equation in equations.values()]

    @jit
    def forward(points: dict[str, Tensor]) -> Tensor:
        fields = {**points, **model(points)}
        loss = sum(residual(fields).square().mean() for residual in residuals)
        autodiff.clear()
        return loss

    def step(x: Tensor, y: Tensor) -> Tensor:
        model.clear_gradients()
        x, y = x.detach(), y.detach()
        x.stop_gradient = y.stop_gradient = False
        loss = forward({"x": x, "y": y})
        loss.backward()
        return loss

    inputs = [(paddle.randn([256, 1]), paddle.randn([256, 1])) for _ in range(2)]
    return Workload(step, inputs, model.state_dict())
