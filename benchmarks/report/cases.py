"""Which workloads each table shows, and what is asked of them."""

from __future__ import annotations

import math
from pathlib import Path

BENCHMARKS = Path(__file__).resolve().parents[1]
SUITES = (BENCHMARKS / "suite", BENCHMARKS / "extra")

# The least speed-up over tuned eager, on one thread.
TARGETS = {
    "mlp_infer": 8,
    "lstm_loop": 25,
    "llama_decode": 10,
    "deepfm": 10,
    "policy_step": 5,
    "norm_gelu_residual": 15,
    "rmsnorm_rope_swiglu": 10,
    "diffusion_stencil": 8,
    "adam_update": 5,
    "bert_infer": 3,
    "mobilenet_v3_small": 5,
    "resnet18": 1.8,
}
MEAN_TARGET = 8
TRAINING_TARGETS = {
    "mlp_whole_step": 8,
    "focal_giou_loss": 10,
    "mlp_train": 1.8,
    "bert_train": 3,
    "pinn_train": 3,
    "convnet_train": 2.5,
}
TRAINING_MEAN_TARGET = 4
FULL_SIZE = ("bert_base_layer", "resnet18_224", "resnet50_224", "resnet18_batch32")

# The workloads that are one call of a layer with no branch on data, and the least speed-up over Paddle Inference.
EXPORTED = {
    "mlp_infer": None,
    "lstm_loop": None,
    "deepfm": None,
    "norm_gelu_residual": None,
    "rmsnorm_rope_swiglu": None,
    "bert_infer": None,
    "resnet18": None,
    "mobilenet_v3_small": 1.5,
    "resnet18_224": 0.85,
}
TWINS = ("mlp_infer", "lstm_loop", "norm_gelu_residual", "resnet18")

LIBRARIES = BENCHMARKS / "libraries"
PUBLISHED = {
    "nlp_ernie": 2,
    "nlp_llama_decode": 4,
    "nlp_llama_recompute": 1,
    "seg_pp_liteseg": 1.8,
    "det_pp_yoloe_train": 1.3,
    "sci_navier_stokes": 2,
}
PUBLISHED_MEAN_TARGET = 2.5
FURTHER = tuple(f"more_{name}" for name in "bert gpt t5 albert bisenet fast_scnn segformer lcnet swin deeponet".split())

THREADED, THREADS_TARGET = ("resnet18", "resnet18_224", "bert_base_layer"), 1.6
STARTED, EMPTY_CACHE_TARGET, FULL_CACHE_TARGET = "resnet18", 2, 0.5
WEIGHED = ("mobilenet_v3_small", "resnet18_224", "bert_base_layer", "bert_train", "convnet_train", "pinn_train")
MEMORY_TARGET = 1.2
DEPTHS = (100, 1000)

GEMM_SIDE = 1024
IMAGES, CHANNELS, IMAGE_SIDE = 8, 128, 28
STREAMED = [16384, 1024]
STREAMED_BYTES = 4 * math.prod(STREAMED)
# The floating-point operations of a step, or the bytes that it must read and write.
OPERATIONS = {"gemm": 2 * GEMM_SIDE**3, "convolution": 2 * IMAGES * IMAGE_SIDE**2 * 9 * CHANNELS**2}
TRAFFIC = {"bias_gelu": 2 * STREAMED_BYTES, "rms_norm": 2 * STREAMED_BYTES}
