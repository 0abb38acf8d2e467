"""Whole training programs."""

import contextlib
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent


def test_examples_loss_falls_and_tracks_eagers(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train.py", "--steps", "200"])
    runpy.run_path(str(HERE.parents[1] / "examples" / "train.py"), run_name="__main__")
    _, *rows, eager_time, sot_time = capsys.readouterr().out.splitlines()
    steps, eager, translated = np.array([row.split() for row in rows], float).T
    assert steps[-1] == 199 and eager[-1] < eager[0] / 2
    np.testing.assert_allclose(translated, eager, rtol=2e-3)
    assert eager_time.startswith("eager: ") and sot_time.startswith("sot: ")


def free_endpoints(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in sockets]


def test_data_parallel_on_two_processes(tmp_path):
    master, *endpoints = free_endpoints(3)
    shared = {
        "PADDLE_DISTRI_BACKEND": "gloo",
        "GLOO_SOCKET_IFNAME": "lo",
        "PADDLE_MASTER": master,
        "PADDLE_TRAINERS_NUM": "2",
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
    }
    workers = [
        subprocess.Popen(
            [sys.executable, HERE / "data_parallel_worker.py"],
            env={**os.environ, **shared, "PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": endpoint},
            cwd=tmp_path,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, endpoint in enumerate(endpoints)
    ]
    try:
        for worker in workers:
            _, errors = worker.communicate(timeout=120)
            assert worker.returncode == 0, errors
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
