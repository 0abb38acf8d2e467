"""The process's code cache, and the translator that it calls on a miss."""

from __future__ import annotations

import inspect
import itertools
import math
import sys
import time
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType
from typing import Any

import paddle

import sot_env
import sot_executor.capture.models  # noqa: F401 - fills the registries
import sot_hook
from sot_executor.base import builtin_names, collector, cpython, reasons
from sot_executor.base.locations import Location
from sot_executor.capture.bytecode.frame import flatten, unflatten
from sot_executor.capture.resume.resumer import Continuation, Resumer
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.vm.handlers import Invoke
from sot_executor.capture.vm.locations import user_location
from sot_executor.capture.vm.machine import Machine
from sot_executor.paddle_abi import flags
from sot_executor.reporting import events, progress
from sot_executor.reporting.counters import counts
from sot_executor.reporting.reporter import EVENTS, Reporter, warn
from sot_executor.translation.entries import EntryBuilder
from sot_guards import (
    Argument,
    Attr,
    CachePolicy,
    Call,
    Callee,
    Dispatcher,
    Guard,
    Is,
    OpcodeExecutorCache,
    Request,
    Table,
    Translation,
)

SECONDS_FOR_ONE_CODE = 40.0
SECONDS_IN_ALL = 15 * 60.0
_FAST_PATH_HITS = 32
_PATIENCE = 4  # translations in a row that no call hits, before the cache backs off
_TURNS_TO_SETTLE = 2  # if a loop's turn misses after so many others have, no two are alike, and the rest is unrolled
_TRIVIAL_GUARDS = 50  # a few ops need this many, and translate in a millisecond or two
_STACK_NEEDED = 150
# An entry whose objects die frees its place, so the size limit alone would not end the translating.
_TRANSLATIONS_PER_ENTRY = 10
NOT_A_PLAIN_CALL = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

_LEAVE_ALONE = Translation((), None)
_NOT_THIS_TIME = Translation((), None, cacheable=False)


def translate(request: Request) -> Translation:
    settings = sot_env.settings()
    if settings.disable:
        return _LEAVE_ALONE
    if not paddle.in_dynamic_mode() or not _has_stack_to_spare() or not builtin_names.are_intact():
        return _NOT_THIS_TIME
    reporter, history = Reporter(settings, request.options), request.table.history
    if flags.inspects_ops():  # as under FLAGS_check_nan_inf, where any op may raise, even after it has written
        reporter.log(EVENTS, "%s runs eagerly while Paddle's flags inspect every op", _name_of(request))
        return Translation([Is(Call(flags.inspects_ops), True)], None)
    counts["translations"] += 1
    history["translations"] = history.get("translations", 0) + 1
    if reporter.wants_details:
        _announce(request, reporter)
    if refusal := _refusal(request, settings):
        reporter.stop(refusal, _definition(request.target))
        return _LEAVE_ALONE if refusal.reason is reasons.LIMIT else Translation(_same_code(request), None)
    start = time.thread_time()
    seconds = min(SECONDS_FOR_ONE_CODE - history.get("seconds", 0), SECONDS_IN_ALL - counts["milliseconds"] / 1000)
    t = Trace(settings, request.options, history)
    try:
        with sot_hook.intercept(None), progress.showing(f"translating {request.table.name}"):
            return _trace(t, request, start + seconds if settings.enable_compile_time_limit else math.inf)
    finally:
        t.close()
        history["seconds"] = history.get("seconds", 0) + time.thread_time() - start
        counts["milliseconds"] += round((time.thread_time() - start) * 1000)


def _announce(request: Request, reporter: Reporter) -> None:
    name = _name_of(request)
    reporter.tell(events.Started(name, request.failure()))
    if len(request.table) or request.table.history["translations"] > 1:
        reporter.log(EVENTS, "translating %s again: %s", name, request.cause())
    elif isinstance(request.target, Continuation):
        reporter.log(EVENTS, "translating %s: resuming there for the first time", name)
    else:
        reporter.log(EVENTS, "translating %s: first call", name)


def _trace(t: Trace, request: Request, deadline: float) -> Translation:
    target, call = request.target, None
    if isinstance(target, Continuation):
        resumer, t.profile.is_resumed = target.resumer, True
        t.profile.observe_locals(request.args)
        named = enumerate(zip(_live_names(target), request.args, strict=True))
        t.frames += unflatten(target.layouts, [t.track(Argument(index, name), arg) for index, (name, arg) in named])
    else:
        resumer = Resumer(cache, request.table, request.options)
        t.profile.observe_arguments(request.args)
        split = len(request.args) - len(request.keywords)
        names = [*_parameter_names(target, request.args[:split]), *request.keywords]
        args = [
            t.track(Argument(index, name), arg)
            for index, (name, arg) in enumerate(zip(names, request.args, strict=True))
        ]
        call = Invoke(t.track(Callee(), target), args[:split], dict(zip(request.keywords, args[split:], strict=True)))
    unrolls_all = t.options.fullgraph or request.table.unused >= _TURNS_TO_SETTLE
    completion = Machine(t, deadline, unrolls_all).run(call)
    start = target.layouts if isinstance(target, Continuation) else ()
    return EntryBuilder(t, resumer, request.table.history, start).of(completion)


def _refusal(request: Request, settings: sot_env.Settings) -> reasons.Stop | None:
    history = request.table.history
    if history["translations"] > _TRANSLATIONS_PER_ENTRY * settings.max_cache_size:
        return reasons.LIMIT(limit=f"{history['translations'] - 1} translations of one function")
    spent = history.get("seconds", 0) > SECONDS_FOR_ONE_CODE or counts["milliseconds"] > SECONDS_IN_ALL * 1000
    if spent and settings.enable_compile_time_limit:
        return reasons.LIMIT(limit="time")
    if type(request.target) is FunctionType and request.target.__code__.co_flags & NOT_A_PLAIN_CALL:
        return reasons.UNSUPPORTED_CODE(what="a generator or a coroutine that is called from outside")
    return None


def _same_code(request: Request) -> list[Guard]:
    return [Is(Attr(Callee(), "__code__"), request.target.__code__)]


def _has_stack_to_spare() -> bool:
    try:
        sys._getframe(max(sys.getrecursionlimit() - _STACK_NEEDED, 0))
    except ValueError:
        return True
    return False


def code_of(target: object) -> CodeType | None:
    """The code that the user wrote for a callable, found by looking through decorators."""
    seen: set[int] = set()
    while id(target) not in seen:
        seen.add(id(target))
        if type(target) is MethodType:
            target = target.__func__
        elif type(target) in (FunctionType, Dispatcher):
            target = vars(target).get("__wrapped__", target)
    return target.__code__ if type(target) is FunctionType else None


def table_for(target: Callable[..., Any]) -> Table:
    code = code_of(target)
    return cache.table(code) if code else cache.new_table(type(target).__qualname__)


def _parameter_names(target: object, args: tuple[object, ...]) -> list[str]:
    """The names of the positional arguments, for printing guards."""
    layer = args[0] if target is paddle.nn.Layer.__call__ and args else target
    code = code_of(cpython.class_attribute(type(layer), "forward")) or code_of(target)
    is_bound = issubclass(type(target), (MethodType, paddle.nn.Layer))
    return [*(code.co_varnames[is_bound : code.co_argcount] if code else ()), *[""] * len(args)][: len(args)]


def _live_names(continuation: Continuation) -> list[str]:
    frames = unflatten(continuation.layouts, itertools.repeat(""))
    for frame in frames:
        frame.function = frame.program.code.co_name
        frame.slots = [slot or name for slot, name in zip(frame.slots, frame.program.slot_names, strict=True)]
    return flatten(frames)[1]


def _name_of(request: Request) -> str:
    if not isinstance(request.target, Continuation):
        return request.table.name
    where = user_location(unflatten(request.target.layouts, itertools.repeat(None)))
    return f"{request.target.resumer.table.name} after line {where.lineno if where else '?'}"


def _definition(target: object) -> Location | None:
    code = target.layouts[-1].program.code if isinstance(target, Continuation) else code_of(target)
    return code and Location(code.co_filename, code.co_firstlineno)


def _policy() -> CachePolicy:
    settings = sot_env.settings()
    fast_path = _FAST_PATH_HITS if settings.unsafe_cache_fastpath else None
    return CachePolicy(
        settings.max_cache_size, fast_path, settings.enable_strict_guard_check, _PATIENCE, _TRIVIAL_GUARDS
    )


def _report_full(request: Request) -> None:
    count = len(request.table)
    if count >= sot_env.settings().max_cache_size:
        what = f"has been translated {count} times, which is SOT_MAX_CACHE_SIZE, so calls that match none of those"
    else:
        what = "keeps missing the cache, and is not called again in the same way, so most calls that match none of its"
    failure = request.failure()
    cause = f"This guard keeps failing: {failure}" if failure else f"This call missed because {request.cause()}"
    warn(f"{_name_of(request)} {what} translations now run eagerly. {cause}.", _definition(request.target))


cache = OpcodeExecutorCache(
    translate, context=sot_env.ACTIVE, policy=_policy, on_full=_report_full, around_translation=collector.Pause
)
