"""The disk cache saves compiling, and whatever is wrong with it costs only that."""

import errno
import os
import shutil
import stat
import subprocess
import sys
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import sot_kernels
from sot_kernels import DiskCache, Program, Target, compile_program, param
from sot_kernels.codegen.emitter import Function
from sot_kernels.runtime import jit

PROGRAM = """
import sys
from pathlib import Path
import numpy as np
from sot_kernels import DiskCache, Program, compile_program, dim, ops, param
from sot_kernels.runtime import jit

compiled, compile_object = [], jit.object_code
jit.object_code = lambda *args: compiled.append(args) or compile_object(*args)
x, w = param("float32", (dim("rows"), dim("depth"))), param("float32", (dim("depth"), 40))
with DiskCache(Path(sys.argv[1])).in_use():
    run = compile_program(Program([x, w], [ops.softmax(x @ w, 1), x * x]))
spread, squares = run(np.full((3, 5), 2, "float32"), np.ones((5, 40), "float32"))
assert np.allclose(spread, 1 / 40) and (squares == 4).all()
print(len(compiled))
"""


@pytest.fixture
def cache(tmp_path):
    return DiskCache(tmp_path / "parent" / "cache")


def is_hit(cache, key, payload=b"code"):
    found = cache.read(key)
    assert found in (None, payload)
    if found is None:
        cache.write(key, payload)
    return found is not None


def entry_of(cache, key, payload=b"code"):
    before = set(cache.folder.glob("*"))
    assert not is_hit(cache, key, payload)
    (path,) = set(cache.folder.glob("*")) - before
    return path


def start(folder, **variables):
    command = [sys.executable, "-c", PROGRAM, str(folder)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, env={**os.environ, **variables})


def compilations(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return int(output)


def test_two_processes_fill_it_at_once_and_a_third_compiles_nothing(cache):
    fillers = [start(cache.folder, PYTHONHASHSEED=seed) for seed in "12"]
    assert max(map(compilations, fillers)) > 0
    filled = cache.usage()
    assert compilations(start(cache.folder, PYTHONHASHSEED="3")) == 0
    assert cache.usage() == filled


def test_an_edit_of_the_compiler_retires_its_code(cache, tmp_path):
    copy = shutil.copytree(Path(sot_kernels.__file__).parent, tmp_path / "sot_kernels")
    first = compilations(start(cache.folder, PYTHONPATH=str(tmp_path)))
    with (copy / "codegen" / "jit.py").open("a") as source:
        source.write("# edited\n")
    assert compilations(start(cache.folder, PYTHONPATH=str(tmp_path))) == first > 0


def test_the_code_and_the_processor_are_in_the_key(cache):
    host = Target.host()
    with cache.in_use():
        for number, target in [(1, host), (1, host), (2, host), (1, replace(host, features=""))]:
            fn = Function("i64", [])
            fn.ret(number)
            jit.link(fn, target)
    assert cache.usage()[0] == 3


def test_it_is_used_only_in_its_block_and_on_its_thread(cache):
    def negate(length):
        x = param("float32", (length,))
        results.append(compile_program(Program([x], [-x]))(np.ones(length, "float32"))[0].sum())

    results = []
    with cache.in_use():
        thread = threading.Thread(target=negate, args=(3,))
        thread.start()
        thread.join()
    negate(4)
    assert results == [-3, -4]
    assert not cache.folder.exists()


def test_the_folder_and_its_files_are_private_whatever_the_umask(cache):
    umask = os.umask(0)
    try:
        entry = entry_of(cache, "key")
    finally:
        os.umask(umask)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache.folder, entry)] == [0o700, 0o600]
    assert is_hit(cache, "key")


DAMAGE = {
    "emptied": lambda path, other: path.write_bytes(b""),
    "truncated": lambda path, other: path.write_bytes(path.read_bytes()[:-1]),
    "extended": lambda path, other: path.write_bytes(path.read_bytes() + b"\0"),
    "altered": lambda path, other: path.write_bytes(path.read_bytes().replace(b"code", b"coda")),
    "another entry": lambda path, other: other.replace(path),
    "writable by others": lambda path, other: path.chmod(0o666),
    "a link": lambda path, other: (path.replace(other), path.symlink_to(other)),
    "a pipe": lambda path, other: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_compiled_again_and_mended(cache, damage):
    damage(entry_of(cache, "key"), entry_of(cache, "other key"))
    assert not is_hit(cache, "key")
    assert is_hit(cache, "key")


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_folder_that_others_can_write_is_neither_read_nor_written(cache, mode):
    entry = entry_of(cache, "key")
    cache.folder.chmod(mode)
    assert not is_hit(cache, "key")
    assert not is_hit(cache, "new key")
    assert list(cache.folder.iterdir()) == [entry]


def test_the_folder_of_another_user_is_neither_read_nor_written(cache, monkeypatch):
    entry = entry_of(cache, "key")
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    assert not is_hit(cache, "key")
    assert not is_hit(cache, "new key")
    assert list(cache.folder.iterdir()) == [entry]


def refuse(*args, **kwargs):
    raise OSError(errno.EROFS, "read-only file system")


def test_a_read_only_cache_still_serves(cache, monkeypatch):
    entry_of(cache, "key")
    # Not by permissions, which do not stop root.
    monkeypatch.setattr(tempfile, "mkstemp", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert [is_hit(cache, key) for key in ("key", "new key", "new key")] == [True, False, False]


def test_a_failed_write_leaves_nothing_behind(cache):
    entry = entry_of(cache, "key")
    entry.unlink()
    entry.mkdir()
    assert not is_hit(cache, "key")
    assert list(cache.folder.iterdir()) == [entry]


def test_a_folder_that_cannot_exist_is_an_empty_cache(tmp_path):
    (tmp_path / "file").touch()
    cache = DiskCache(tmp_path / "file" / "cache")
    assert [is_hit(cache, "key"), is_hit(cache, "key")] == [False, False]
    cache.clear()
    assert cache.usage() == (0, 0)


def test_the_least_recently_used_go_first(cache):
    cache.limit, payload = 10_000, bytes(1000)
    entries = [entry_of(cache, str(key), payload) for key in range(6)]
    for age, entry in enumerate(entries):
        os.utime(entry, (age, age))
    assert is_hit(cache, "0", payload)
    for key in range(6, 12):
        entry_of(cache, str(key), payload)
        assert cache.usage()[1] <= cache.limit
    assert [entry.exists() for entry in entries[:3]] == [True, False, False]
    assert entries[-1].exists()


def test_trimming_and_clearing_delete_only_its_own_files(cache):
    cache.limit = 4000
    entry = entry_of(cache, "key")
    (cache.folder / "folder").mkdir()
    names = [
        "notes.txt",
        entry.stem,
        f"{entry.stem}.o",
        f"mine{entry.suffix}",
        f"{entry.name}~",
        f"folder/{entry.name}",
    ]
    for name in names:
        (cache.folder / name).write_bytes(bytes(5000))
    (cache.folder / f"{'0' * 64}{entry.suffix}").symlink_to("notes.txt")
    theirs = set(cache.folder.rglob("*")) - {entry}
    assert cache.usage() == (1, entry.stat().st_size)

    for key in range(8):
        entry_of(cache, str(key), bytes(1000))
    entry.with_stem(f"{entry.stem}.a1b2_c3d").write_bytes(b"the draft of a process that was killed")
    cache.clear()
    assert set(cache.folder.rglob("*")) == theirs
    assert cache.usage() == (0, 0)
