"""From a seed to the source of a program, whose entry point is `main`."""

import random
import re
import warnings
from typing import NamedTuple

import fuzz_grammar as grammar

_HOLE = re.compile(r"([$@])([a-z]+)")
_BLOCK = re.compile(r"( *)\.\.\.(\w*)")
# For each kind of callee: whether it yields, and whether it may do so inside `try` or `with`.
_CALLEES = {"call": (False, False), "generator": (True, False), "guarded": (True, True)}
_MOST_CALLEES = 3


class Place(NamedTuple):
    """Where a statement stands."""

    depth: int
    yields: bool = False
    guarded: bool = False
    loop: bool = False
    handler: bool = False
    nested: bool = False


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.functions = []
        self.callees = 0

    def function(self, name, place, statements, result):
        body = [*grammar.PROLOGUE]
        for _ in range(statements):
            shielded = name == "main" and self.random.random() < 0.75
            body += self.expand(grammar.SHIELD, place) if shielded else self.statement(place)
        body += [self.fill("yield $int")] if place.yields else []
        body += [self.fill(f"return {result}")]
        self.functions += [f"def {name}({grammar.PARAMETERS}):", *(f"    {line}" for line in body), ""]

    def callee(self, kind):
        yields, guarded = _CALLEES[kind]
        if self.callees == _MOST_CALLEES:
            return "(v for v in a)" if yields else "n"
        self.callees += 1
        name = f"{kind}{self.callees}"
        self.function(name, Place(1, yields, guarded), self.random.randint(1, 2), "$int")
        return self.fill(f"{name}(@tensor, @tensor, $int, @int, @list, @list, d, s, q, @box, @box, f, it)", 0)

    def statement(self, place):
        if place.depth and self.random.random() < 0.4:
            guards = self.random.random() < 0.45
            form = self.random.choice(grammar.GUARDING if guards else grammar.COMPOUNDS)
            yields = place.yields and (place.guarded or not guards)
            if not (place.nested and form.startswith("def")):
                return self.expand(form, place._replace(depth=place.depth - 1, yields=yields))
        special = grammar.IN_A_LOOP * place.loop + grammar.IN_A_HANDLER * place.handler
        special += grammar.IN_A_GENERATOR * 2 * place.yields
        return [
            self.fill(self.random.choice(special if special and self.random.random() < 0.35 else grammar.STATEMENTS))
        ]

    def expand(self, form, place):
        lines = []
        for line in form.splitlines():
            block = _BLOCK.fullmatch(line)
            lines += [block[1] + inner for inner in self.block(block[2], place)] if block else [self.fill(line)]
        return lines

    def block(self, kind, place):
        lines = []
        if kind == "function":
            place, lines = Place(place.depth, nested=True), [*grammar.PROLOGUE]
        elif kind in ("loop", "handler"):
            place = place._replace(**{kind: True})
        for _ in range(1 if kind == "one" else self.random.randint(1, 2)):
            lines += self.statement(place)
        return lines

    def fill(self, form, depth=2):
        return _HOLE.sub(lambda hole: self.expression(*hole.groups(), depth), form)

    def expression(self, sigil, kind, depth):
        if sigil == "@":
            return self.random.choice(grammar.VARIABLES[kind])
        if kind in _CALLEES:
            return self.callee(kind)
        if kind in grammar.EXPRESSIONS and self.random.random() < (0, 0.4, 0.75)[depth]:
            return self.fill(self.random.choice(grammar.EXPRESSIONS[kind]), depth - 1)
        return self.random.choice(grammar.LEAVES[kind])


def write_program(seed):
    writer = Writer(seed)
    while True:
        writer.function("main", Place(2), writer.random.randint(1, 4), "$any, x, n, b")
        source = "\n".join(writer.functions)
        try:
            with warnings.catch_warnings(action="ignore"):
                compile(source, "<fuzz>", "exec")
        except SyntaxError:  # a few forms do not nest, such as `:=` in the iterable of a comprehension
            writer.functions, writer.callees = [], 0
        else:
            return source
