"""Results do not depend on the devices, the hosts or an interruption."""

import os
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
import study_process
from study_process import FITTED, SLOW, huge_fit, huge_rows, plain_fit, values

import mixot as mx


@pytest.fixture
def launch(tmp_path):
    started = []

    def start(role, *arguments):
        command = [sys.executable, study_process.__file__, role, tmp_path, *map(str, arguments)]
        settings = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONHASHSEED": str(len(started) + 1)}
        started.append(subprocess.Popen(command, env=settings, stderr=subprocess.PIPE, text=True))
        return started[-1]

    with jax.default_device("cpu"):
        yield start
    for process in started:
        process.kill()
        process.communicate()


def finish(process):
    errors = process.communicate(timeout=300)[1]
    assert process.returncode == 0, errors
    return errors


def test_a_killed_study_resumes_to_the_same_result(launch, tmp_path):
    process = launch("killed")
    while len(list(tmp_path.glob("*.npz"))) < 5:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    process.kill()
    process.wait()
    saved = len(mx.Study.load(tmp_path).to_frame())
    assert 0 < saved < 3000
    before = set(tmp_path.glob("*.npz"))
    np.testing.assert_array_equal(values(**SLOW, checkpoint=tmp_path), values(**SLOW))
    added = set(tmp_path.glob("*.npz")) - before
    assert sum(len(np.load(path)["arr_0"]) for path in added) == 3000 - saved


def test_a_disk_that_refuses_writes_loses_nothing(launch, tmp_path):
    assert "CheckpointWarning" in finish(launch("full_disk"))
    expected = values(replicates=2000)
    np.testing.assert_array_equal(np.load(tmp_path / "found.npy"), expected)
    assert 0 < len(mx.Study.load(tmp_path).to_frame()) < 8000 and not list(tmp_path.glob(".*"))
    np.testing.assert_array_equal(values(replicates=2000, checkpoint=tmp_path), expected)


def test_three_devices(launch, tmp_path):
    process, expected, fitted = launch("devices"), values(), values(**FITTED)
    finish(process)
    found = np.load(tmp_path / "found.npz")
    for name in ("all", "wide", "last"):
        np.testing.assert_allclose(found[name], expected, atol=1e-6)
    np.testing.assert_allclose(found["fitted"], fitted, atol=1e-5)
    # Another process, with other devices, knows the experiment again.
    resumed = values(**FITTED | {"replicates": 25}, checkpoint=tmp_path / "fits")
    np.testing.assert_array_equal(resumed[:22], found["fitted"])


def test_two_hosts(launch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for process in [launch("host", port, number) for number in (0, 1)]:
        finish(process)
    for number in (0, 1):
        found = np.load(tmp_path / f"{number}.npz")
        np.testing.assert_allclose(found["study"], values(), atol=1e-6)
        for name, seed, count in (("replicate", 0, 1), ("alone", number, 5)):
            expected = mx.replicate(jax.random.uniform, jax.random.key(seed), count)
            np.testing.assert_array_equal(found[name], expected)
        assert "hosts disagree" in str(found["error"])
    assert not (tmp_path / "1").exists()
    assert sum(len(np.load(path)["arr_0"]) for path in (tmp_path / "0").iterdir()) == 404


@pytest.mark.slow
def test_three_devices_share_the_rows_of_one_fit(launch, tmp_path):
    finish(launch("shared_rows"))
    found, expected = np.load(tmp_path / "found.npz"), jax.jit(huge_fit)(*huge_rows())
    np.testing.assert_allclose(found["traced"], expected, atol=1e-4)
    np.testing.assert_allclose(found["plain"], plain_fit(), atol=1e-4)
    draws = mx.replicate(jax.random.uniform, jax.random.key(0), 5)
    np.testing.assert_array_equal(found["draws"], draws)
    # No device ever holds all the rows.
    program = str(found["program"])
    assert "[9999,5]" in program and "29997,5]" not in program and "[5,29997]" not in program
