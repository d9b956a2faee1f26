import json
import shutil
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

import mixot as mx
from mixot.studies import checkpoint, jobs

KEY = jax.random.key(0)
FIRST_FORMAT = Path(__file__).with_name("format_1")


def uniform(key, n, scale, table=np.ones(2)):  # noqa: B008
    return {"u": jax.random.uniform(key) * scale * table.sum() / n, "size": n}


def run(directory, experiment=uniform, **options):
    defaults = {"sizes": [1, 2], "replicates": 40, "key": KEY, "factors": {"scale": {"a": 1.0}}}
    return mx.study(experiment, checkpoint=directory, **defaults | options).to_frame()


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def stored(directory):
    return sum(len(part.outcomes.replicates) for part in checkpoint.read_parts(directory))


def test_a_study_is_extended_and_repeats_nothing(tmp_path):
    run(tmp_path)
    more = {"sizes": [3, 2, 1], "replicates": 70, "factors": {"scale": {"b": 2.0, "a": 1.0}}}
    assert run(tmp_path, **more).equals(run(None, **more)) and stored(tmp_path) == 6 * 70
    before = contents(tmp_path)
    assert run(tmp_path, replicates=9).equals(run(None, replicates=9))
    assert contents(tmp_path) == before and len(mx.Study.load(tmp_path).to_frame()) == 6 * 70


def by_callback(factor):
    def experiment(key, n, scale):
        u = jax.random.uniform(key)
        return {"u": jax.pure_callback(lambda u: u * np.float32(factor), u, u)}

    return experiment


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"key": jax.random.key(1)}, "different key"),
        ({"key": jax.random.key(1), "sizes": [5]}, "different key"),
        ({"factors": {"scale": {"a": 1.0001}}}, "different experiment"),
        ({"factors": {"scale": {"a": 2.0}}, "sizes": [5]}, "different experiment"),
        ({"factors": {"scale": {"b": 1.0}}}, "none of this study's labels"),
        ({"factors": {"scale": ["a"], "table": [1]}}, "whose factors are"),
        ({"experiment": lambda *a, **k: uniform(*a, **k, table=np.arange(2.0))}, "has changed"),
        (
            {"experiment": lambda *a, **k: dict(zip("vw", uniform(*a, **k).values(), strict=True))},
            "has changed",
        ),
    ],
)
def test_another_studys_checkpoint_is_refused_and_left_alone(tmp_path, change, cause):
    run(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=cause):
        run(tmp_path, **change)
    assert contents(tmp_path) == before


def test_another_dtype_is_refused(tmp_path):
    run(tmp_path)
    with jax.enable_x64(True), pytest.raises(ValueError, match="different dtype"):
        run(tmp_path)


def test_a_callback_is_judged_by_its_results(tmp_path):
    assert run(tmp_path, by_callback(2)).equals(run(tmp_path, by_callback(2)))
    with pytest.raises(ValueError, match="different experiment"):
        run(tmp_path, by_callback(3))


@pytest.mark.parametrize("damage", ["truncated", "empty", "flipped"])
def test_damage_costs_only_the_damaged_file(tmp_path, damage):
    expected = run(tmp_path)
    path = max(tmp_path.iterdir(), key=lambda path: len(np.load(path)["arr_0"]))
    lost, content = len(np.load(path)["arr_0"]), bytearray(path.read_bytes())
    content[content.index(np.load(path)["arr_0"].tobytes()) + 5] ^= 1
    path.write_bytes(content[: {"truncated": 300, "empty": 0, "flipped": None}[damage]])
    with pytest.warns(mx.CheckpointWarning, match=path.name):
        assert len(mx.Study.load(tmp_path).to_frame()) == 80 - lost
        assert run(tmp_path).equals(expected) and stored(tmp_path) == 80


def test_work_that_a_full_disk_refused_is_saved_once_it_has_room(tmp_path, monkeypatch):
    refusals, sync = iter(range(2)), checkpoint.os.fsync

    def fsync(file):
        if next(refusals, None) is not None:
            raise OSError(28, "No space left on device")
        sync(file)

    monkeypatch.setattr(checkpoint.os, "fsync", fsync)
    with pytest.warns(mx.CheckpointWarning, match="No space") as seen:
        found = run(tmp_path)
    assert len(seen) == 1 and mx.Study.load(tmp_path).to_frame().equals(found)


def test_a_path_that_cannot_be_a_directory_is_refused(tmp_path):
    (tmp_path / "taken").write_text("mine")
    with pytest.raises(OSError, match="must be a directory"):
        run(tmp_path / "taken")
    assert (tmp_path / "taken").read_text() == "mine"
    with pytest.raises(FileNotFoundError, match="no replicates"):
        mx.Study.load(tmp_path)


def test_a_newer_format_is_refused(tmp_path):
    np.savez(tmp_path / "replicates-1.npz", header=json.dumps({"version": 2}))
    with pytest.raises(ValueError, match="Upgrade mixot"):
        run(tmp_path)


def test_the_first_format_opens_and_resumes_under_other_software(tmp_path):
    shutil.copytree(FIRST_FORMAT, tmp_path, dirs_exist_ok=True)
    with warnings.catch_warnings(action="error"):
        assert mx.Study.load(tmp_path).to_frame().equals(run(None, sizes=[2], replicates=10))
    with pytest.raises(ValueError, match="changed its 'u'"):
        run(tmp_path, factors={"scale": {"a": 1.1}})
    with pytest.warns(mx.CheckpointWarning, match="made by mixot 0.0"):
        assert run(tmp_path).equals(run(None)) and stored(tmp_path) == 80


def test_a_new_size_checks_every_old_label(tmp_path):
    run(tmp_path, factors={"scale": {"a": 1.0, "b": 2.0}})
    with pytest.raises(ValueError, match="scale='b' has changed"):
        run(tmp_path, sizes=[7], factors={"scale": {"a": 1.0, "b": 3.0}})


def test_the_order_of_the_results_is_no_change(tmp_path):
    first = run(tmp_path)
    again = run(tmp_path, lambda *a, **k: dict(reversed(uniform(*a, **k).items())), replicates=41)
    assert again[again["replicate"] < 40].reset_index()[first.columns].equals(first)


def test_a_change_in_few_replicates_is_found_after_an_upgrade(tmp_path, monkeypatch):
    def covers(key, n, scale):
        return {"covered": abs(jax.random.normal(key)) < scale}

    run(tmp_path, covers, replicates=300, factors={"scale": {"z": 1.96}})
    monkeypatch.setattr(jobs, "__version__", "99")
    with pytest.raises(ValueError, match="changed its 'covered'"):
        run(tmp_path, covers, factors={"scale": {"z": 1.645}})
