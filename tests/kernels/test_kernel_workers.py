"""Other processes compile the same code, and whatever happens to them costs only time."""

import ctypes
import errno
import os
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from sot_kernels import DiskCache, Program, Target, compile_program, dim, ops, param
from sot_kernels.building import Request, scheduled
from sot_kernels.codegen.calls import as_call
from sot_kernels.codegen.driver import Driver
from sot_kernels.codegen.emitter import Function
from sot_kernels.ir.records import from_record, to_record
from sot_kernels.objects import _units
from sot_kernels.runtime import batch, jit, workers
from sot_kernels.runtime.batch import Batch, Unit
from sot_kernels.runtime.workers import Worker

HOST = Target.host()


def units(count):
    for number in range(count):
        fn = Function("i64", [])
        fn.ret(number)
        yield Unit(f"f{number}", fn.text(f"f{number}", "weak_odr"), jit.Effort.PLAIN)


def objects(count):
    return [jit.object_code({unit.symbol: unit.content}, unit.effort, HOST) for unit in units(count)]


def layers(count, scale=2.0):
    x = start = param("float32", (dim("rows"), 24))
    weights = [param("float32", (24, 24)) for _ in range(count)]
    for w in weights:
        x = ops.softmax(x @ w * scale, 1) + x
    return Program([start, *weights], [x], checks=[ops.everywhere(start <= 1e9)])


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_worker_gives_the_code_that_this_process_would(monkeypatch):
    monkeypatch.setattr(batch, "_TEXT_FOR_A_WORKER", 1)
    monkeypatch.setattr(batch, "_TEXT_IN_A_MODULE", 1)
    given = list(units(5))
    with closing(Batch(HOST, 1)) as work:
        for unit in given:
            work.add(unit)
        wait_until(lambda: work._exchange() or isinstance(given[2].content, bytes))
        assert work.finish(given) == objects(5)


@pytest.mark.parametrize(
    "command", [None, ["/no/such/python"], [sys.executable, "-Sc", ""], [sys.executable, "-Sc", "while 1: input()"]]
)
def test_the_work_of_a_worker_that_fails_or_hangs_is_done_here(monkeypatch, command):
    monkeypatch.setattr(batch, "_TEXT_FOR_A_WORKER", 1)
    monkeypatch.setattr(batch, "_TEXT_IN_A_MODULE", 1)
    monkeypatch.setattr(workers, "_command", lambda: command)
    with closing(Batch(HOST, 2)) as work:
        assert work.finish([*map(work.add, units(5))]) == objects(5)


def test_a_process_that_can_open_no_more_files_does_the_work_itself(monkeypatch):
    def socketpair():
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(batch, "_TEXT_FOR_A_WORKER", 1)
    monkeypatch.setattr(socket, "socketpair", socketpair)
    with closing(Batch(HOST, 1)) as work:
        assert work.finish([work.add(*units(1))]) == objects(1)


def test_objects_may_overlap_and_may_hold_functions_whose_callees_are_missing():
    caller = Function("void", [])
    caller.call("missing", "void", linkage="extern_weak")
    f0, f1, f2 = ({unit.symbol: unit.content} for unit in units(3))
    modules = f0 | f1 | {"caller": caller.text("caller", "weak_odr")}, f1 | f2, f2 | f0
    loaded = jit.load([jit.object_code(x, jit.Effort.PLAIN, HOST) for x in modules], ["f0", "f1", "f2"], {})
    assert [ctypes.CFUNCTYPE(ctypes.c_int64)(code.address)() for code in loaded.values()] == [0, 1, 2]


def test_a_worker_waits_for_work_whatever_the_hosts_timeout_for_sockets(request):
    request.addfinalizer(lambda: socket.setdefaulttimeout(None))
    socket.setdefaulttimeout(5)
    with closing(Worker()) as worker:
        assert worker.call(os.get_blocking, 0)


def test_a_folder_that_a_worker_cannot_write_is_reported(tmp_path):
    (tmp_path / "file").touch()
    failures = []
    with DiskCache(tmp_path / "file", on_failure=failures.append).in_use(), closing(Worker()) as worker:
        x = param("float32", (3,))
        assert Request(Program([x], [x + x]), HOST, is_threaded=False).build_in(worker)
    assert len(failures) == 1


def test_a_whole_program_is_built_alike_in_a_worker(tmp_path):
    _units.cache_clear()  # which may hold its functions in other company
    here = Request(layers(2), HOST, is_threaded=False).build()
    with DiskCache(tmp_path).in_use(), closing(Worker()) as worker:
        request = Request(layers(2), HOST, is_threaded=False)
        assert request.build_in(worker) == request.find() == here._replace(key=request.key)
        assert not worker.call(eval, "{'paddle', 'pytest'} & set(__import__('sys').modules)")
        with pytest.raises(ConnectionError):
            worker.call(int, "no number")
        assert request.build_in(worker) is None


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_busy_worker_dies_with_its_parent():
    script = """if True:
        import os, time
        from sot_kernels.runtime.workers import Worker
        worker = Worker()
        print(worker.call(os.getpid), flush=True)
        worker.submit(time.sleep, 1000)
        worker.poll()
        os._exit(0)
    """
    status = Path("/proc", subprocess.check_output([sys.executable, "-c", script], text=True).strip(), "stat")

    def is_over():
        try:
            return status.read_text().rpartition(")")[2].split()[0] == "Z"
        except OSError:
            return True

    wait_until(is_over)


def test_a_program_is_known_by_its_structure():
    record = to_record(layers(3))
    assert record == to_record(layers(3)) == to_record(from_record(record))
    assert str(from_record(record)) == str(layers(3))
    assert len({record, *map(to_record, [layers(2), layers(3, 0.0), layers(3, -0.0)])}) == 4


def test_a_hit_runs_no_pass(tmp_path, monkeypatch):
    arrays = np.ones((3, 24), "float32"), np.eye(24, dtype="float32")
    with DiskCache(tmp_path).in_use():
        (first,) = compile_program(layers(1))(*arrays)
        monkeypatch.setattr(Request, "start", None)
        np.testing.assert_array_equal(compile_program(layers(1))(*arrays)[0], first)


def test_more_layers_add_only_rows_to_the_drivers_table():
    def lines(program):
        steps, work = scheduled(program, HOST, is_threaded=False)
        return Driver(steps, program, work, as_call, lambda _: "kernel").fn.text("run").count("\n")

    assert lines(layers(40)) < 1.1 * lines(layers(10))
