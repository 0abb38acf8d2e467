"""What loaded code costs the process, and that it is given back."""

import ctypes
import gc
import sys
from pathlib import Path

import pytest

from sot_kernels import DiskCache, Target
from sot_kernels.host import Function, link


def mappings():
    """The range of each that can be run."""
    rows = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
    return [range(*(int(end, 16) for end in span.split("-"))) for span, rights, *_ in rows if "x" in rights]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_libraries_share_mappings_and_go_with_their_last_user(tmp_path):
    fn = Function("double", ["double"])
    fn.ret(fn.call("cbrt", "double", fn.parameters[0] * 13.5))
    with DiskCache(tmp_path).in_use():
        before = len(mappings())
        loaded = [link(fn, Target.host()) for _ in range(200)]
    assert len(mappings()) - before < 100  # each gap that earlier tests have left may take one
    survivor, addresses = loaded[0], [code.address for code in loaded]
    del loaded
    gc.collect()
    spans = mappings()
    assert [address for address in addresses if any(address in span for span in spans)] == [survivor.address]
    assert ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(survivor.address)(2) == pytest.approx(3)
