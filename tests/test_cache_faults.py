"""Processes that share a cache, die in it, or cannot write to it."""

import errno
import os
import random
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch
from cache_builder import KEY, obtain
from helpers import TESTS, error, frames_of, small_decoder, warnings_in

from vae_accel import make_batched_decode_fn
from vae_accel.cache import Cache


@contextmanager
def builder(root):
    command = [sys.executable, TESTS / "cache_builder.py", root]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield process
        finally:
            process.kill()


def test_eight_processes_build_once(cache_dir):
    with ExitStack() as stack:
        processes = [stack.enter_context(builder(cache_dir)) for _ in range(8)]
        for process in processes:
            print("once", file=process.stdin, flush=True)
        said = sorted(process.stdout.read() for process in processes)
    assert said == ["built\n"] + 7 * ["loaded\n"]


def test_a_killed_builder_leaves_nothing_partial_and_no_lock(cache_dir):
    moments, cache = random.Random(0), Cache(cache_dir)
    for _ in range(12):
        with builder(cache_dir) as process:
            print("for ever", file=process.stdin, flush=True)
            time.sleep(moments.uniform(0.005, 0.05))
            assert process.poll() is None
        obtain(cache, 0)
        assert obtain(cache, 0) == "loaded"
        assert not list(cache_dir.glob("*.partial"))


def test_a_builder_that_hangs_is_not_waited_for_ever(cache_dir, monkeypatch):
    monkeypatch.setattr("vae_accel.cache._LOCK_SECONDS", 0.1)
    with Cache(cache_dir).open(KEY):
        assert obtain(Cache(cache_dir), 0) == "built"


def decoded(decoder):
    decode, latents = make_batched_decode_fn(decoder, 2, True), torch.randn(1, 2, 4, 3, 3)
    assert error(decode(latents), frames_of(decoder, latents)) < 1e-5
    return decode.report.backend, decode.report.from_cache


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize(
    ("call", "backend"),
    [
        ("os.fsync", "tensorrt"),
        ("pathlib.Path.write_text", "tensorrt"),
        ("pathlib.Path.write_bytes", "eager"),
        ("os.mkdir", "eager"),
    ],
)
def test_the_disk_is_full(call, backend, stand_ins, cache_dir, monkeypatch):
    decoder = small_decoder()
    with monkeypatch.context() as patch:
        patch.setattr(call, failing(errno.ENOSPC))
        assert decoded(decoder) == (backend, False)
    assert not Cache(cache_dir).entries()
    assert [decoded(decoder), decoded(decoder)] == [("tensorrt", False), ("tensorrt", True)]


def test_a_read_only_cache_is_still_read(stand_ins, cache_dir, monkeypatch, caplog):
    decoded(old := small_decoder())
    before, opener = sorted(cache_dir.rglob("*")), os.open

    def refuse_writes(path, flags, *others, **options):
        if flags & (os.O_WRONLY | os.O_RDWR) and Path(path).is_relative_to(cache_dir):
            failing(errno.EROFS)()
        return opener(path, flags, *others, **options)

    monkeypatch.setattr(os, "open", refuse_writes)  # permissions would not stop root
    assert [decoded(old), decoded(small_decoder())] == [("tensorrt", True), ("tensorrt", False)]
    assert sorted(cache_dir.rglob("*")) == before
    assert all("Cannot cache builds" in warning for warning in warnings_in(caplog))


@pytest.fixture(params=["another owner", "writable by all"])
def shared_mount(request, cache_dir, tmp_path, monkeypatch):
    """Returns a list of directories in which `stat` cannot show who wrote a file."""
    mounts, real_lstat = [cache_dir], Path.lstat

    def lstat(path):
        mode, inode, device, link_count, uid, *others = real_lstat(path)
        if any(map(path.is_relative_to, mounts)):
            uid, mode = (uid + 1, mode) if request.param == "another owner" else (uid, mode | 0o777)
        return os.stat_result((mode, inode, device, link_count, uid, *others))

    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(Path, "lstat", lstat)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return mounts


def store_engine(cache, key=KEY, content=b"engine"):
    with cache.open(key) as entry:
        (entry.folder / "1").mkdir()
        (entry.folder / "1" / "engine").write_bytes(content)
        entry.record = {"label": "engine"}
    return cache.root / f"{key}.entry"


@pytest.mark.parametrize("includes_state_directory", [False, True])
def test_the_cache_hits_on_a_shared_mount(
    includes_state_directory, shared_mount, stand_ins, tmp_path, caplog
):
    shared_mount += [tmp_path / "state"] * includes_state_directory
    decoder = small_decoder()
    assert [decoded(decoder), decoded(decoder)] == [("tensorrt", False), ("tensorrt", True)]
    assert not warnings_in(caplog)
    (secret,) = tmp_path.rglob("cache.key")
    assert not any(map(secret.is_relative_to, shared_mount))


@pytest.mark.parametrize("origin", ["unsigned", "another secret", "another key", "modified"])
def test_an_entry_of_unknown_origin_is_not_loaded(origin, shared_mount, cache_dir, tmp_path):
    cache = Cache(cache_dir)
    stored = store_engine(cache)
    assert cache.recall(KEY) == {"label": "engine"}
    # Its checksums are consistent, as in an entry that another user built.
    unsigned = store_engine(Cache(tmp_path / "private"), content=b"other")
    if origin == "another secret":
        (tmp_path / "state" / "vae_accel" / "cache.key").unlink()
    elif origin == "another key":
        shutil.rmtree(stored)
        store_engine(cache, "0" * 32).rename(stored)
    else:
        if origin == "unsigned":
            shutil.rmtree(stored)
        shutil.copytree(unsigned, stored, dirs_exist_ok=True)
    assert cache.recall(KEY) is None
    with cache.open(KEY) as entry:
        assert (entry.record, list(entry.folder.iterdir())) == (None, [])


def test_a_verified_entry_cannot_change_while_it_is_open(shared_mount, cache_dir):
    stored = store_engine(cache := Cache(cache_dir))
    with cache.open(KEY) as entry:
        (stored / "1" / "engine").write_bytes(b"other")
        assert (entry.folder / "1" / "engine").read_bytes() == b"engine"


def test_no_private_directory_gives_a_warning(shared_mount, cache_dir, tmp_path, caplog):
    shared_mount.append(tmp_path)
    store_engine(cache := Cache(cache_dir))
    assert cache.recall(KEY) is None
    (warning,) = warnings_in(caplog)
    assert "entries cannot be signed" in warning
