"""Speed up an OCR model of which you have only the exported files.

    python exported_ocr.py FOLDER    # it holds inference.json and inference.pdiparams, as PaddleOCR's downloads do

Without a folder, a small text recogniser is exported first.
"""

import argparse
import tempfile
import timeit
from pathlib import Path

import paddle
from paddle import nn

import sot

USUAL = (1, 3, 320, 320)  # stands in for the sizes that the model leaves open


class Recogniser(nn.Layer):
    """A CRNN: convolutions read a line of text, and an LSTM scores the characters at each position."""

    def __init__(self) -> None:
        super().__init__()
        stages = [(3, 32, 2), (32, 64, 2), (64, 128, (2, 1)), (128, 128, (2, 1))]
        self.features = nn.Sequential(
            *(nn.Sequential(nn.Conv2D(a, b, 3, step, 1), nn.BatchNorm2D(b), nn.Hardswish()) for a, b, step in stages)
        )
        self.context, self.scores = nn.LSTM(128, 48, direction="bidirect"), nn.Linear(96, 97)

    def forward(self, lines: paddle.Tensor) -> paddle.Tensor:
        columns = self.features(lines).mean(2).transpose([0, 2, 1])
        return nn.functional.softmax(self.scores(self.context(columns)[0]))


def load(folder: Path | None) -> nn.Layer:
    if folder:
        return paddle.jit.load(str(folder / "inference"))
    with tempfile.TemporaryDirectory() as scratch:
        sot.export(Recogniser(), [paddle.rand([2, 3, 48, 64])], f"{scratch}/inference", dynamic_axes={0: [0, 3]})
        return load(Path(scratch))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path)
    folder = parser.parse_args().folder
    if folder and not (folder / "inference.json").is_file():
        parser.error(f"{folder} has no inference.json")
    model = load(folder)
    (declared,) = [op.result(0).shape for op in model.program().global_block().ops if op.name() == "pd_op.data"]
    image = paddle.rand([size if size > 0 else usual for size, usual in zip(declared, USUAL)])

    contenders = {"Paddle": model, "sot": sot.symbolic_translate(model), "sot, frozen": sot.freeze(model)}

    expected = model(image)
    for name, contender in contenders.items():
        for _ in range(3):  # the first call translates, and the second compiles
            difference = float((contender(image) - expected).abs().max())
        milliseconds = min(timeit.repeat(lambda call=contender: call(image), number=1, repeat=10)) * 1e3
        print(f"{name:<12} {milliseconds:8.2f} ms, and at most {difference:.1e} from Paddle's result")


if __name__ == "__main__":
    main()
