"""What each opcode of CPython 3.11 to 3.13 means, in micro-ops."""

from __future__ import annotations

import dis
import operator
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from sot_executor.capture.bytecode.listing import Instruction
from sot_executor.capture.bytecode.program import Apply, Branch, Literal, Op
from sot_executor.capture.polyfills import opcodes, patterns

Micro: TypeAlias = tuple[Op, Any]
Expansion: TypeAlias = Callable[[Instruction], list[Micro]]

SINCE_312 = sys.version_info >= (3, 12)
SINCE_313 = sys.version_info >= (3, 13)
NULL_ABOVE_CALLABLE = SINCE_313
JUMP_IF_NONE = ("POP_JUMP_IF_NONE" if SINCE_312 else "POP_JUMP_FORWARD_IF_NONE", *["CACHE"] * SINCE_313)

# They do nothing, or only prepare the next instruction, so the interpreter must enter before them.
PREFIXES = frozenset({"NOP", "RESUME", "EXTENDED_ARG", "PRECALL", "KW_NAMES"})

POP: Micro = (Op.POP, None)
NULL: Micro = (Op.NULL, None)
SPREAD: Micro = (Op.SPREAD, None)
SWAP: Micro = (Op.SWAP, 2)

_ARITHMETIC = "add and floordiv lshift matmul mul mod or pow rshift sub truediv xor".split()
_BINARY = [getattr(operator, f"__{prefix}{name}__") for prefix in ("", "i") for name in _ARITHMETIC]
_COMPARISONS = dict(zip(dis.cmp_op, map(vars(operator).get, "lt le eq ne gt ge".split()), strict=False))
_CONVERSIONS = (None, str, repr, ascii)


def pick(function: Any, *operands: int | Literal, pops: int) -> Micro:
    return Op.APPLY, Apply(function, operands, pops)


def apply(function: Any, count: int, *literals: object) -> Micro:
    """Apply `function` to the top `count` items, which it consumes, and then to `literals`."""
    return pick(function, *range(count, 0, -1), *map(Literal, literals), pops=count)


def always(*micros: Micro) -> Expansion:
    return lambda _: list(micros)


def with_arg(op: Op) -> Expansion:
    return lambda instr: [(op, instr.arg)]


def with_value(op: Op) -> Expansion:
    return lambda instr: [(op, instr.argval)]


def _slot_pair(first: Op, second: Op) -> Expansion:
    return lambda instr: [(first, instr.arg >> 4), (second, instr.arg & 15)]


def _gather(function: Any, each: int = 1) -> Expansion:
    return lambda instr: [apply(function, each * instr.arg)]


def _add_to(function: Any, count: int = 1) -> Expansion:
    """LIST_APPEND and its kin, whose container lies `arg` items below the operands."""
    return lambda instr: [pick(function, instr.arg + count, *range(count, 0, -1), pops=count), POP]


def _jump_if(truth: bool) -> Expansion:
    test = [] if SINCE_313 else [apply(operator.truth, 1)]
    return lambda instr: [*test, (Op.BRANCH, Branch(truth, instr.argval))]


def _jump_or_pop(truth: bool) -> Expansion:
    return lambda instr: [pick(operator.truth, 1, pops=0), (Op.BRANCH, Branch(truth, instr.argval)), POP]


def _jump_if_none(negate: bool) -> Expansion:
    return lambda instr: [(Op.BRANCH, Branch(None, instr.argval, negate))]


def _as_callable(load: Micro, is_callable: int) -> list[Micro]:
    """A method is loaded bound, with NULL beside it: a form that every CALL accepts."""
    if not is_callable:
        return [load]
    return [load, NULL] if NULL_ABOVE_CALLABLE else [load, NULL, SWAP]


def _compare(instr: Instruction) -> list[Micro]:
    to_bool = [apply(operator.truth, 1)] if SINCE_313 and instr.arg & 16 else []
    return [apply(_COMPARISONS[instr.argval], 2), *to_bool]


def _for_iter(instr: Instruction) -> list[Micro]:
    branch = Branch(opcodes.DONE, instr.argval, pops=False, drops=() if SINCE_312 else (1, 1))
    return [pick(next, 1, Literal(opcodes.DONE), pops=0), (Op.BRANCH, branch)]


def _send(instr: Instruction) -> list[Micro]:
    branch = Branch(True, instr.argval, drops=() if SINCE_312 else (2,))
    return [pick(opcodes.send, 2, 1, pops=1), SPREAD, (Op.BRANCH, branch)]


def _format_value(instr: Instruction) -> list[Micro]:
    conversion, has_spec = _CONVERSIONS[instr.arg & 3], instr.arg & 4
    if has_spec:
        return [apply(opcodes.format_converted, 2, conversion) if conversion else apply(format, 2)]
    return [apply(conversion, 1), apply(format, 1)] if conversion else [apply(format, 1)]


def _raise(instr: Instruction) -> list[Micro]:
    if not instr.arg:
        return [(Op.RAISE_HANDLED, None)]
    return [apply(opcodes.as_exception if instr.arg == 1 else opcodes.with_cause, instr.arg), (Op.RAISE, None)]


def _intrinsic(instr: Instruction) -> list[Micro]:
    functions = {
        "INTRINSIC_UNARY_POSITIVE": operator.pos,
        "INTRINSIC_LIST_TO_TUPLE": tuple,
        "INTRINSIC_STOPITERATION_ERROR": opcodes.leaving_generator,
    }
    known = instr.argval in functions
    return [apply(functions[instr.argval], 1) if known else (Op.UNSUPPORTED, instr.argval)]


def _import_name(instr: Instruction) -> list[Micro]:
    return [(Op.GLOBALS, None), apply(opcodes.import_name, 3, instr.argval)]


def _merge_keywords(instr: Instruction) -> list[Micro]:
    callee = instr.arg + (4 if NULL_ABOVE_CALLABLE else 3)
    return [pick(opcodes.merge_keywords, instr.arg + 1, 1, callee, pops=1), POP]


def _load_super(instr: Instruction) -> list[Micro]:
    return _as_callable(apply(opcodes.super_attribute, 3, instr.argval, bool(instr.arg & 2)), instr.arg & 1)


EXPANSIONS: dict[str, Expansion] = {
    # The stack
    "LOAD_CONST": with_value(Op.CONST),
    "LOAD_ASSERTION_ERROR": always((Op.CONST, AssertionError)),
    "LOAD_BUILD_CLASS": always((Op.LOAD_GLOBAL, "__build_class__")),
    "PUSH_NULL": always(NULL),
    "POP_TOP": always(POP),
    "COPY": with_arg(Op.COPY),
    "SWAP": with_arg(Op.SWAP),
    # Variables
    **dict.fromkeys(("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_CLOSURE"), with_arg(Op.LOAD_SLOT)),
    "LOAD_FAST_AND_CLEAR": with_arg(Op.TAKE_SLOT),
    "STORE_FAST": with_arg(Op.STORE_SLOT),
    "DELETE_FAST": with_arg(Op.DELETE_SLOT),
    "LOAD_FAST_LOAD_FAST": _slot_pair(Op.LOAD_SLOT, Op.LOAD_SLOT),
    "STORE_FAST_LOAD_FAST": _slot_pair(Op.STORE_SLOT, Op.LOAD_SLOT),
    "STORE_FAST_STORE_FAST": _slot_pair(Op.STORE_SLOT, Op.STORE_SLOT),
    "MAKE_CELL": with_arg(Op.MAKE_CELL),
    "LOAD_DEREF": with_arg(Op.LOAD_CELL),
    "STORE_DEREF": with_arg(Op.STORE_CELL),
    "DELETE_DEREF": with_arg(Op.DELETE_CELL),
    "LOAD_GLOBAL": lambda i: _as_callable((Op.LOAD_GLOBAL, i.argval), i.arg & 1),
    "STORE_GLOBAL": with_value(Op.STORE_GLOBAL),
    "DELETE_GLOBAL": with_value(Op.DELETE_GLOBAL),
    "LOAD_NAME": with_value(Op.LOAD_NAME),
    "STORE_NAME": with_value(Op.STORE_NAME),
    # Attributes and items
    "LOAD_ATTR": lambda i: _as_callable(apply(getattr, 1, i.argval), SINCE_312 and i.arg & 1),
    "LOAD_METHOD": lambda i: _as_callable(apply(getattr, 1, i.argval), True),
    "LOAD_SUPER_ATTR": _load_super,
    "STORE_ATTR": lambda i: [pick(setattr, 1, Literal(i.argval), 2, pops=2), POP],
    "DELETE_ATTR": lambda i: [apply(delattr, 1, i.argval), POP],
    "BINARY_SUBSCR": always(apply(operator.getitem, 2)),
    "STORE_SUBSCR": always(pick(operator.setitem, 2, 1, 3, pops=3), POP),
    "DELETE_SUBSCR": always(apply(operator.delitem, 2), POP),
    "BINARY_SLICE": always(apply(slice, 2), apply(operator.getitem, 2)),
    "STORE_SLICE": always(apply(slice, 2), pick(operator.setitem, 2, 1, 3, pops=3), POP),
    # Operators
    "BINARY_OP": lambda i: [apply(_BINARY[i.arg], 2)],
    "COMPARE_OP": _compare,
    "IS_OP": lambda i: [apply(operator.is_not if i.arg else operator.is_, 2)],
    "CONTAINS_OP": lambda i: [pick(operator.contains, 1, 2, pops=2), *[apply(operator.not_, 1)] * i.arg],
    "UNARY_NEGATIVE": always(apply(operator.neg, 1)),
    "UNARY_POSITIVE": always(apply(operator.pos, 1)),
    "UNARY_INVERT": always(apply(operator.invert, 1)),
    "UNARY_NOT": always(apply(operator.truth, 1), apply(operator.not_, 1)),
    "TO_BOOL": always(apply(operator.truth, 1)),
    "CALL_INTRINSIC_1": _intrinsic,
    # Displays and unpacking
    "BUILD_TUPLE": _gather(opcodes.build_tuple),
    "BUILD_LIST": _gather(opcodes.build_list),
    "BUILD_SET": _gather(opcodes.build_set),
    "BUILD_MAP": _gather(opcodes.build_dict, each=2),
    "BUILD_CONST_KEY_MAP": lambda i: [apply(opcodes.build_dict_with_keys, i.arg + 1)],
    "BUILD_SLICE": _gather(slice),
    "LIST_TO_TUPLE": always(apply(tuple, 1)),
    "LIST_APPEND": _add_to(list.append),
    "LIST_EXTEND": _add_to(opcodes.extend_display),
    "SET_ADD": _add_to(set.add),
    "SET_UPDATE": _add_to(set.update),
    "MAP_ADD": _add_to(dict.__setitem__, 2),
    "DICT_UPDATE": _add_to(opcodes.update_display),
    "DICT_MERGE": _merge_keywords,
    "UNPACK_SEQUENCE": lambda i: [apply(opcodes.unpack, 1, i.arg), SPREAD],
    "UNPACK_EX": lambda i: [apply(opcodes.unpack_starred, 1, i.arg & 255, i.arg >> 8), SPREAD],
    # Strings
    "BUILD_STRING": _gather(opcodes.build_string),
    "FORMAT_VALUE": _format_value,
    "FORMAT_SIMPLE": always(apply(format, 1)),
    "FORMAT_WITH_SPEC": always(apply(format, 2)),
    "CONVERT_VALUE": lambda i: [apply(_CONVERSIONS[i.arg], 1)],
    # Functions. The decoder folds KW_NAMES into the CALL, and SET_FUNCTION_ATTRIBUTE into MAKE_FUNCTION.
    "MAKE_FUNCTION": lambda i: [(Op.MAKE_FUNCTION, i.arg)],
    "CALL": lambda i: [(Op.CALL, (i.arg, ()))],
    "CALL_KW": lambda i: [(Op.CALL, (i.arg, None))],
    "CALL_FUNCTION_EX": with_arg(Op.CALL_SPREAD),
    "RETURN_VALUE": always((Op.RETURN, None)),
    "RETURN_CONST": lambda i: [(Op.CONST, i.argval), (Op.RETURN, None)],
    "IMPORT_NAME": _import_name,
    "IMPORT_FROM": lambda i: [pick(opcodes.import_from, 1, Literal(i.argval), pops=0)],
    # Jumps
    **dict.fromkeys(("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"), with_value(Op.JUMP)),
    **{
        f"POP_JUMP_{direction}IF_{condition}": expansion
        for direction in ("", "FORWARD_", "BACKWARD_")
        for condition, expansion in {
            "TRUE": _jump_if(True),
            "FALSE": _jump_if(False),
            "NONE": _jump_if_none(False),
            "NOT_NONE": _jump_if_none(True),
        }.items()
    },
    "JUMP_IF_TRUE_OR_POP": _jump_or_pop(True),
    "JUMP_IF_FALSE_OR_POP": _jump_or_pop(False),
    # Loops and generators
    "GET_ITER": always(apply(iter, 1)),
    "GET_YIELD_FROM_ITER": always(apply(iter, 1)),
    "FOR_ITER": _for_iter,
    "END_FOR": always(POP) if SINCE_313 else always(POP, POP),
    "YIELD_VALUE": always((Op.YIELD, None)),
    "SEND": _send,
    "END_SEND": always(SWAP, POP),
    # Exceptions
    "RAISE_VARARGS": _raise,
    "RERAISE": always((Op.RERAISE, None)),
    "PUSH_EXC_INFO": always((Op.ENTER_HANDLER, None)),
    "POP_EXCEPT": always((Op.LEAVE_HANDLER, None)),
    "CHECK_EXC_MATCH": always(pick(opcodes.exception_matches, 2, 1, pops=1)),
    "BEFORE_WITH": always(apply(opcodes.enter, 1), SPREAD),
    "WITH_EXCEPT_START": always(pick(opcodes.exit_with_error, 4, 1, pops=0)),
    # Patterns
    "GET_LEN": always(pick(len, 1, pops=0)),
    "MATCH_MAPPING": always(pick(patterns.has_flag, 1, Literal(patterns.MAPPING), pops=0)),
    "MATCH_SEQUENCE": always(pick(patterns.has_flag, 1, Literal(patterns.SEQUENCE), pops=0)),
    "MATCH_KEYS": always(pick(patterns.match_keys, 2, 1, pops=0)),
    "MATCH_CLASS": lambda i: [apply(patterns.match_class, 3, i.arg)],
}
