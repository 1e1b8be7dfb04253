import re
import shlex
from dataclasses import replace
from importlib import import_module

import pytest
import torch
from helpers import TESTS, require

from vae_accel.models.architectures import ARCHITECTURES

PAGES = {page.name: page.read_text("utf-8") for page in (TESTS.parent / "docs").glob("*.md")}


def blocks(language, start=""):
    return [
        pytest.param(code, id=name)
        for name, text in sorted(PAGES.items())
        for code in re.findall(f"```{language}\n({start}.*?)```", text, re.DOTALL)
    ]


@pytest.fixture
def publish(monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parent / "benchmarks")
    return import_module("publish")


@pytest.mark.parametrize("code", blocks("python"))
def test_examples_run(code, tmp_path, monkeypatch):
    require("onnxruntime")
    monkeypatch.chdir(tmp_path)
    exec(code, names := {})
    assert names["frames"].isfinite().all()


@pytest.mark.parametrize("code", blocks("sh", "(?:vae-accel|torchrun)"))
def test_commands_run(code, command, tmp_path, monkeypatch):
    """As one rank. test_datasets.py starts several."""
    require("onnxruntime")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VAE_ACCEL_BACKEND", "eager")
    config, version = ARCHITECTURES["tiny"]
    shallow = replace(config, ch_max=config.ch_0, depths=(1,))
    monkeypatch.setitem(ARCHITECTURES, "tiny", (shallow, version))
    (tmp_path / "latents").mkdir()
    torch.save(torch.randn(2, 16, 2, 2), "latents/a.pt")
    for line in code.splitlines():
        said = command(*shlex.split(re.split("vae.accel", line)[1]))
        assert re.search("Wrote|reproduces|and 0 failed", str(said)), said


def test_links_lead_somewhere(publish):
    for page in publish.pages():
        for name, anchor in re.findall(r"\]\(([\w/.]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            text = (page.parent / name if name else page).read_text("utf-8").lower()
            assert not anchor or f"# {anchor.replace('-', ' ')}\n" in text, (page.name, anchor)


def test_figures_are_those_of_the_result_files(publish):
    for page in publish.pages():
        text = page.read_text("utf-8")
        assert publish.filled(text, publish.recorded()) == text, "run benchmarks/publish.py"


def test_the_headline_is_against_the_best_peer_of_the_same_run(publish, tmp_path):
    def run(**times):
        rows = [{"model": "m", "contender": k.replace("_", "-"), "ms": v} for k, v in times.items()]
        return {"machine": {"device": "a GPU"}, "rows": rows}

    results = [run(eager_peer=9, stock_engine=6, no_tensorrt=4, fp8=1), run(tuned_compile=5)]
    text = publish.filled("<!-- results: headline -->\nold\n<!-- end -->", results)
    assert ("1.50x" in text, "old" in text) == (True, False)
    publish.draw(results, tmp_path / "speed.svg")
    assert "1.50x" in (tmp_path / "speed.svg").read_text("utf-8")
