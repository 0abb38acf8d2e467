"""Semantic search with all-MiniLM-L6-v2, frozen for serving.

    pip install huggingface_hub safetensors tokenizers
    python serve_frozen.py "How do I keep bread fresh?" --precision int8

The model (90 MB) comes from the Hugging Face hub, unless --model names a folder that holds its files.
"""

import argparse
import json
import pickle
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import paddle
from huggingface_hub import hf_hub_download
from paddle import nn
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import sot

DOCUMENTS = [
    "Keep a loaf in a paper bag at room temperature, and freeze what you will not eat within three days.",
    "The night train to Vienna leaves from platform four, and has both seats and sleeping cars.",
    "Tomatoes need six hours of sun a day, and deep watering twice a week.",
    "To reset the router, hold the recessed button for ten seconds until the light blinks.",
    "A compiler translates a program into machine code before it runs.",
    "Puppies should be vaccinated at eight weeks, and again a month later.",
]
QUESTIONS = ["How do I keep bread fresh?", "My wifi has stopped working.", "When does my dog need shots?"]
# From the names in the published checkpoint to those below.
NAMES = {
    "embeddings.word_embeddings": "words",
    "embeddings.position_embeddings": "positions",
    "embeddings.token_type_embeddings": "segments",
    "embeddings.LayerNorm": "norm",
    "encoder.layer.": "encoder.layers.",
    "attention.self.query": "self_attn.q_proj",
    "attention.self.key": "self_attn.k_proj",
    "attention.self.value": "self_attn.v_proj",
    "attention.output.dense": "self_attn.out_proj",
    "attention.output.LayerNorm": "norm1",
    "intermediate.dense": "linear1",
    "output.dense": "linear2",
    "output.LayerNorm": "norm2",
}


class SentenceEncoder(nn.Layer):
    """BERT, with the mean of its tokens as the sentence's vector."""

    def __init__(self, config: dict) -> None:
        super().__init__()
        width, epsilon = config["hidden_size"], config["layer_norm_eps"]
        self.words = nn.Embedding(config["vocab_size"], width)
        self.positions = nn.Embedding(config["max_position_embeddings"], width)
        self.segments = nn.Embedding(config["type_vocab_size"], width)
        self.norm = nn.LayerNorm(width, epsilon)
        heads, inner = config["num_attention_heads"], config["intermediate_size"]
        block = nn.TransformerEncoderLayer(width, heads, inner, activation="gelu", layer_norm_eps=epsilon)
        self.encoder = nn.TransformerEncoder(block, config["num_hidden_layers"])

    def forward(self, tokens: paddle.Tensor) -> paddle.Tensor:
        x = self.words(tokens) + self.positions(paddle.arange(tokens.shape[1])) + self.segments.weight[0]
        return nn.functional.normalize(self.encoder(self.norm(x)).mean(1))


def load(name: str) -> tuple[SentenceEncoder, Tokenizer]:
    def file(part: str) -> str:
        return str(Path(name, part)) if Path(name).is_dir() else hf_hub_download(name, part)

    model, state = SentenceEncoder(json.loads(Path(file("config.json")).read_text())), {}
    for key, value in load_file(file("model.safetensors")).items():
        renamed = key
        for old, new in NAMES.items():
            renamed = renamed.replace(old, new)
        state[renamed] = value.T.copy() if key.startswith("encoder.") else value
    model.set_state_dict({key: state[key] for key in model.state_dict()})
    model.eval()
    tokenizer = Tokenizer.from_file(file("tokenizer.json"))
    tokenizer.no_padding()
    return model, tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--precision", choices=["float32", "bfloat16", "int8", "int4"], default="int8")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", metavar="NAME_OR_FOLDER")
    options = parser.parse_args()
    model, tokenizer = load(options.model)

    # With symbolic sizes from the start, one compilation serves texts of any length.
    frozen = sot.freeze(sot.symbolic_translate(model, dynamic=True), precision=options.precision)

    @paddle.no_grad()
    def embed(text: str, encoder: nn.Layer = frozen) -> np.ndarray:
        return encoder(paddle.to_tensor([tokenizer.encode(text).ids])).numpy()[0]

    for _ in range(2):  # the first call translates, and the second compiles
        embed(DOCUMENTS[0])
    index = np.stack([embed(text) for text in DOCUMENTS])
    with ThreadPoolExecutor(4) as pool:
        for question, vector in zip(options.questions, pool.map(embed, options.questions)):
            print(f"{question}\n    {DOCUMENTS[(index @ vector).argmax()]}")

    def milliseconds(encoder: nn.Layer) -> float:
        return 1e3 * min(timeit.repeat(lambda: embed(DOCUMENTS[0], encoder), number=1, repeat=20))

    cosine = min(vector @ embed(text, model) for text, vector in zip(DOCUMENTS, index))
    megabytes = sum(4 * weight.size for weight in model.parameters()) / 1e6
    print(f"\neager:  {milliseconds(model):.2f} ms a text, {megabytes:.0f} MB")
    print(f"frozen: {milliseconds(frozen):.2f} ms a text, {len(pickle.dumps(frozen)) / 1e6:.0f} MB pickled")
    print(f"least cosine between their vectors: {cosine:.5f}")


if __name__ == "__main__":
    main()
