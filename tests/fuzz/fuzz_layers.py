"""Compare random stacks of layers, translated, with the same stacks run eagerly.

Most calls of a repeated layer are copied from a summary. These layers and their caller read and write one another's
state by many paths, so that a summary which misses a dependence gives another answer.

    python tests/fuzz/fuzz_layers.py --count 5000
"""

import argparse
import random
import sys
import textwrap

import paddle

import sot

DEPTH = 5
PROGRAM = """
import paddle
from paddle import nn

class Box:
    def __init__(self, number):
        self.number, self.items, self.table, self.tensor = number, [number], {{"a": number}}, paddle.full([2], number)

class Block(nn.Layer):
    first = None

    def __init__(self, box, shared, parent):
        super().__init__()
        self.weight = self.create_parameter([2])
        self.box, self.shared, self.parent, self.number = box, shared, [parent], 1.0

    def forward(self, x, pair, given):
        y = x * self.weight
{body}
        return y.tanh(), {result}

class Stack(nn.Layer):
    def __init__(self, numbers):
        super().__init__()
        self.shared = Box(2.0)
        self.blocks = nn.LayerList(Block(Box(number), self.shared, self) for number in numbers)

    def forward(self, x, pairs):
        blocks, shared, seen = self.blocks, self.shared, []
        x = x * 1
{before}
        for at, block in enumerate(blocks):
            pair = pairs[at]
            x = x + pair[0] * sum(pair)
{between}
            x, result = block(x, pair, {given})
            seen.append(result)
        return x, seen

MODEL = Stack({numbers})
BLOCKS, SHARED, PAIRS = list(MODEL.blocks), MODEL.shared, [[paddle.rand([2]), paddle.rand([2])] for _ in MODEL.blocks]
Block.first = SHARED.layer = BLOCKS[0]
SHARED.kept, SHARED.pair = PAIRS[0][0], PAIRS[0]

def change():
{change}

def state():
    boxes = [SHARED, *(block.box for block in BLOCKS)]
    return [(box.number, box.items, box.table, box.tensor) for box in boxes], [x.number for x in BLOCKS], PAIRS
"""
GLOBAL_LAYERS = ["BLOCKS[{k}]", "MODEL.blocks[{k}]", "Block.first", "SHARED.layer"]
PLACES = {
    "body": (["self", "self", "self", "self.parent[0].blocks[{k}]", "self.shared.layer"], ["self.shared"], "y"),
    "caller": (["blocks[{k}]", "shared.layer"], ["shared"], "x"),
    "outside": ([], [], "PAIRS[0][1]"),
}
READS = [
    "{y} = {y} + {box}.number",
    "{y} = {y} + {layer}.number",
    "{y} = {y} + {layer}.weight",
    "{y} = {y} + {box}.tensor",
    "{y} = {y} + {box}.tensor.shape[0]",
    "{y} = {y} + len({box}.items) + {box}.items[-1]",
    "{y} = {y} + len({box}.table)",
    "{y} = {y} + {box}.table.get('b', 0.5)",
    "{y} = {y} + sum({box}.table.values())",
    "{y} = {y} + ({layer} is {layer})",
    "{y} = {y} + ({box} is {box})",
    "{y} = {y} * 2 if {box}.number > 1 else {y}",
    "{y} = {y} + {shared}.kept",
    "{y} = {y} + {shared}.pair[1]",
]
READS_OF_ARGUMENTS = [
    "y = y + pair[0]",
    "y = y + pair[1] * len(pair)",
    "y = y + (pair is {shared}.pair)",
    "y = y + (x is {shared}.kept) + (pair[0] is {shared}.kept)",
    "y = y + getattr(given, 'number', 0) + (given is self)",
    "y = nn.functional.dropout(y)",
    "pair.reverse()",
]
WRITES = [
    "{box}.number = {number}",
    "{layer}.number = {number}",
    "{box}.number += 1",
    "{box}.table['b'] = {number}",
    "{box}.table.pop('b', None)",
    "{box}.items.append({number})",
    "{box}.items = [{number}]",
    "{box}.tensor = {y} * 1",
    "{layer}.box = {box}",
    "old = {shared}.number; {shared}.number = {number}; {shared}.number = old",
    "vars({shared})['layer'] = {layer}",
    "{shared}.kept = {y}",
]
WRITES_IN_THE_LOOP = ["shared.pair = pair", "shared.kept = pair[0]", "shared.layer = block", "pair = [x * 2, x]"]


class Names:
    """Each use of a name in a statement is a random path."""

    def __init__(self, chance, place, uses_globals):
        self._chance, (self._layers, self._shared, self._y) = chance, PLACES[place]
        if uses_globals or not self._layers:
            self._layers, self._shared = self._layers + GLOBAL_LAYERS, [*self._shared, "SHARED"]

    def __getitem__(self, name):
        choose = self._chance.choice
        if name == "layer":
            return choose(self._layers).format(k=choose([0, 0, 1, DEPTH - 1]))
        if name == "box":
            return choose([f"{self['layer']}.box", self["shared"]])
        return {"shared": choose(self._shared), "number": choose([1.0, 3.0]), "y": self._y}[name]


def write_program(seed):
    chance = random.Random(seed)
    uses_globals = chance.random() < 0.4

    def lines(place, statements, most, depth, condition=""):
        chosen = chance.choices(statements, k=chance.randint(0, most))
        text = [statement.format_map(Names(chance, place, uses_globals)) for statement in chosen]
        text = [condition.format(chance.randrange(DEPTH)) + line for line in text]
        return textwrap.indent("\n".join([*text, "pass"]), "    " * depth)

    return PROGRAM.format(
        body=lines("body", READS * 2 + READS_OF_ARGUMENTS * 2 + WRITES, 4, 2),
        result=chance.choice(["None", "[y, x]", "(pair[0], 1)"] * 4 + ["pair", "self.number"]),
        before=lines("caller", READS * 2 + WRITES, 3, 2),
        between=lines("caller", READS + WRITES + WRITES_IN_THE_LOOP * 2, 2, 3, "if at == {}: "),
        given=chance.choice(["None", "None", "shared", "blocks[0]", "self", "at > 2"]),
        numbers=[chance.choice([1.0, 1.0, 1.0, 3.0]) for _ in range(DEPTH)],
        change=lines("outside", WRITES, 2, 1),
    )


def plain(value):
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, paddle.Tensor) else dict(value) if isinstance(value, dict) else value


@paddle.no_grad()
def observe(program, jit):
    paddle.seed(0)
    exec(program, namespace := {})
    model, seen = jit(namespace["MODEL"]), []
    for turn in range(4):
        if turn == 2:
            namespace["change"]()
        seen.append(plain([model(paddle.rand([2]), namespace["PAIRS"]), namespace["state"]()]))
    return seen


def differs(seed):
    program = write_program(seed)
    sot.reset()
    found = observe(program, lambda model: sot.symbolic_translate(model, backend="replay"))
    return repr(found) != repr(observe(program, lambda model: model)) or sot.stats().internal_errors > 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="how many programs")
    options, _ = parser.parse_known_args()
    failed = [seed for seed in range(options.first, options.first + options.count) if differs(seed)]
    if failed:
        print(write_program(failed[0]))
    print(f"{options.count} programs, {len(failed)} failed", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
