import os
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import small_decoder, warnings_in
from hypothesis import given
from hypothesis import strategies as st

from vae_accel import make_batched_decode_fn
from vae_accel.cache import Cache, make_key
from vae_accel.settings import cache_directory


def from_cache(decoder, batch_size=2, example=(4, 3, 3), **options):
    report = make_batched_decode_fn(decoder, batch_size, True, example=example, **options).report
    assert report.backend == "tensorrt"
    return report.from_cache


def store(cache, name, size):
    with cache.open(make_key(name)) as entry:
        (entry.folder / "artifact").write_bytes(bytes(size))
        entry.record = {"label": name}


def test_everything_that_decides_a_build_is_in_its_key(stand_ins, monkeypatch):
    decoder = small_decoder()
    assert [from_cache(decoder), from_cache(decoder)] == [False, True]
    assert not from_cache(decoder, batch_size=3)
    assert not from_cache(decoder, example=(4, 3, 4))
    assert not from_cache(decoder, precision="bf16")
    decoder[0].weight.data[5, 1, 2, 0] += 1e-3
    assert not from_cache(decoder)
    decoder[1].negative_slope = 0.2
    assert not from_cache(decoder)
    stand_ins["tensorrt"].version = "2"
    assert not from_cache(decoder)
    monkeypatch.setattr("vae_accel.runtime.workload._environment", lambda _: ["another GPU"])
    assert not from_cache(decoder)
    monkeypatch.setenv("REPLACE_SANA", "0")
    assert [from_cache(decoder), from_cache(decoder)] == [False, True]


@pytest.mark.parametrize("name", ["artifact", "record.json", "checksums.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 9)])
def test_a_damaged_entry_is_rebuilt(name, damage, stand_ins, cache_dir):
    decoder = small_decoder()
    from_cache(decoder)
    (artifact,) = cache_dir.glob("*/artifact")
    damage(artifact.with_name(name))
    assert [from_cache(decoder), from_cache(decoder)] == [False, True]


def test_entries_are_private(stand_ins, cache_dir):
    from_cache(small_decoder())
    assert {stat.S_IMODE(p.stat().st_mode) & 0o077 for p in [cache_dir, *cache_dir.iterdir()]} == {
        0
    }


def test_decoding_works_where_nothing_can_be_cached(stand_ins, tmp_path, caplog):
    (tmp_path / "file").touch()
    decode = make_batched_decode_fn(small_decoder(), 2, True, cache_dir=tmp_path / "file" / "cache")
    assert decode(torch.randn(1, 1, 4, 3, 3)).isfinite().all()
    assert decode.report.backend == "tensorrt"
    (warning,) = warnings_in(caplog)
    assert "Cannot cache builds" in warning


def test_pruning_spares_the_new_build_and_other_files(stand_ins, cache_dir, monkeypatch):
    monkeypatch.setenv("TENSORRT_MAX_CACHE_SIZE_MB", "1")
    (cache_dir / "notes.entry").mkdir(parents=True)
    (cache_dir / "model.trt").write_bytes(bytes(2 << 20))
    old, new = small_decoder(), small_decoder()
    assert [from_cache(old), from_cache(new), from_cache(new)] == [False, False, True]
    assert len(list(cache_dir.glob("*/artifact"))) == 1
    Cache(cache_dir).prune(0)
    assert {p.name for p in cache_dir.iterdir() if p.suffix != ".lock"} == {
        "notes.entry",
        "model.trt",
    }


@given(st.lists(st.integers(0, 5000), min_size=1, max_size=5), st.integers(1, 12000))
def test_pruning_keeps_the_most_recent_that_fit(tmp_path, sizes, limit):
    cache = Cache(tmp_path / "property")
    cache.prune(0)
    for i, size in enumerate(sizes):
        store(cache, str(i), size)
        os.utime(cache.root / f"{make_key(str(i))}.entry", (i, i))
    before = cache.entries()
    removed = cache.prune(limit)
    assert removed + cache.entries() == before
    kept = sum(entry.size for entry in cache.entries())
    assert kept <= limit
    assert not removed or kept + removed[-1].size > limit


def test_one_of_many_builders_builds(cache_dir):
    def obtain(_):
        with Cache(cache_dir).open(make_key("shared")) as entry:
            if built := entry.record is None:
                time.sleep(0.1)
                entry.record = {"label": "shared"}
            return built

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(obtain, range(4))) == 1


def test_where_the_cache_is(monkeypatch, cache_dir, tmp_path):
    monkeypatch.setenv("TENSORRT_CACHE_DIR", str(tmp_path / "engines"))
    assert cache_directory(tmp_path / "given") == tmp_path / "given"
    assert cache_directory() == cache_dir
    monkeypatch.delenv("VAE_ACCEL_CACHE_DIR")
    assert cache_directory() == tmp_path / "engines"
    monkeypatch.delenv("TENSORRT_CACHE_DIR")
    assert cache_directory() == Path(torch.hub.get_dir()) / "vae_accel"
