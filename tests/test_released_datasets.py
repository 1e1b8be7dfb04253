"""A dataset directory that a release wrote resumes in every later release."""

import json
import shutil
from functools import partial

import pytest
from helpers import GOLDENS, load_golden
from released_datasets import CASES, DATASETS, fill_weights, make_arguments

from vae_accel.models import dcae
from vae_accel.models.identity import hash_model
from vae_accel.models.taehv import VARIANTS, Taehv
from vae_accel.runtime.inputs import as_decoder

RELEASE = DATASETS / "0.1.0"
MODEL_HASHES = json.loads((RELEASE / "model_hashes.json").read_text())
COMPLETE = "0 frame(s). 1 were there already, and 0 failed"


@pytest.fixture
def copy_case(tmp_path, monkeypatch):
    """Return a function that copies a case with new mtimes, and returns its arguments."""

    def copy_case(case):
        if CASES[case][0] != "owl":
            pytest.importorskip("diffusers")
        shutil.copytree(RELEASE / case, tmp_path / case, copy_function=shutil.copyfile)
        return make_arguments(case, tmp_path, tmp_path / "model")

    monkeypatch.setattr("vae_accel.cli.renderer.make_batched_decode_fn", None)
    return copy_case


@pytest.mark.parametrize("case", CASES)
def test_released_directory_resumes_without_decoding(case, copy_case, command):
    flags = [] if "--scale" in CASES[case][3] else ["--latent-space", "vae"]
    assert COMPLETE in str(command(*copy_case(case), *flags))


@pytest.mark.parametrize("case", ["owl_pt", "owl_mp4", "tiny"])
def test_model_without_normalization_resumes_with_the_released_flags(case, copy_case, command):
    assert COMPLETE in str(command(*copy_case(case)))


@pytest.mark.parametrize("case", ["kl", "kl_scaled", "wan"])
def test_other_latent_space_is_not_complete(case, copy_case, command, capsys):
    assert command(*copy_case(case), "--latent-space", "pipeline") == 1
    assert "from another model, setting or input" in capsys.readouterr().err


def test_released_directory_needs_the_latent_space(copy_case, command):
    assert "pass --latent-space" in command(*copy_case("kl"))


def test_newly_readable_file_does_not_invalidate_an_output(copy_case, command, capsys, tmp_path):
    arguments = copy_case("owl_pt")
    (tmp_path / "owl_pt/latents/a.latent").touch()
    assert command(*arguments) == 1
    assert "1 were there already, and 1 failed" in capsys.readouterr().out


@pytest.mark.parametrize("name", MODEL_HASHES)
def test_model_hash_has_its_released_value(name):
    if name in GOLDENS:
        model = load_golden(name)[0]
    else:
        model = fill_weights(Taehv(VARIANTS[name], width=2)).eval()
    assert hash_model(model) == MODEL_HASHES[name]


def test_model_hash_ignores_class_names_and_new_attributes(request):
    decoder, head_class = load_golden("v1_landscape")[0], dcae.LandscapeHead
    request.addfinalizer(partial(setattr, head_class, "__name__", head_class.__name__))
    head_class.__name__ = "RenamedHead"
    decoder.new_attribute = 1
    assert hash_model(decoder) == MODEL_HASHES["v1_landscape"]


def test_resuming_does_not_depend_on_the_adapter(copy_case, command, monkeypatch):
    def make_extended_adapter(model):
        adapter = as_decoder(model)
        adapter.new_attribute, adapter.new_module = 1, dcae.ResBlock(8)
        return adapter

    monkeypatch.setattr("vae_accel.cli.renderer.as_decoder", make_extended_adapter)
    assert COMPLETE in str(command(*copy_case("ltx"), "--latent-space", "vae"))
