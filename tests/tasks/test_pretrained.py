"""Pretrained models, on a small timm model that the tests save themselves."""

import json
import sys

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy

from sojourn.config.keys import TaskSettings
from sojourn.errors import InputError
from sojourn.privacy import torch_models
from sojourn.privacy.verification import choose_method
from sojourn.tasks import pretrained

GREY = (1, 16, 16)
MEAN, DEVIATION = (0.1, 0.2, 0.3), (0.5, 0.25, 0.125)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("hub"))


def save_model(cache):
    """Return a hub's cache with one model in it, that model's folder, and the model."""
    import timm

    repository = cache / "models--timm--test_resnet.r160_in1k"
    (folder := repository / "snapshots" / "abc").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", zero_init_last=False)
    model(torch.randn(8, 3, 32, 32))  # gives its BatchNorms statistics
    config = {"input_size": [3, 160, 160], "mean": MEAN, "std": DEVIATION, "classifier": "fc"}
    (folder / "config.json").write_text(
        json.dumps({"architecture": "test_resnet", "num_classes": 1000, "pretrained_cfg": config})
    )
    save_file(model.state_dict(), folder / "model.safetensors")
    return cache, folder, model.eval()


def build(name, shape=GREY, pixels=(0.5, 0.25), **settings):
    chosen = TaskSettings(**settings).model_copy(update={"model": name})
    return pretrained.maker(chosen, shape, 3, pixels)()


def trained(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


def test_plain_names_stay_our_own():
    assert not pretrained.is_pretrained("resnet18")
    assert all(map(pretrained.is_pretrained, ["resnet18.a1_in1k", "timm/resnet18", "local-dir:a"]))


@pytest.mark.parametrize(
    "name", ["test_resnet.r160_in1k", "timm/test_resnet", "hf-hub:timm/test_resnet.r160_in1k"]
)
def test_a_cached_model_needs_no_network_and_trains_only_its_head(name, saved, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(saved[0]))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    model = build(name)
    assert trained(model) == {"head.weight", "head.bias"}
    assert torch.equal(model.features.backbone.conv1[0].weight, saved[2].conv1[0].weight)
    assert model[0](torch.randn(2, *GREY)).norm(dim=1).tolist() == pytest.approx(
        [pretrained.FEATURE_NORM] * 2
    )


@pytest.mark.parametrize(
    ("shape", "size"), [(GREY, (64, 64)), ((3, 80, 120), (80, 120)), ((3, 320, 480), (160, 240))]
)
def test_images_reach_the_backbone_as_it_was_trained_on_them(shape, size, saved):
    white = torch.full((1, *shape), (1 - 0.5) / 0.25)
    seen = build(f"local-dir:{saved[1]}", shape).features.images(white)
    assert seen.shape == (1, 3, *size)
    assert seen.mean(dim=(0, 2, 3)).tolist() == pytest.approx([1.8, 3.2, 5.6], rel=1e-4)


@pytest.mark.parametrize("finetune", ["lora", "all"])
def test_adapters_and_whole_backbones_start_as_pretrained_and_clip_in_batches(finetune, saved):
    torch.manual_seed(0)
    model = build(f"local-dir:{saved[1]}", finetune=finetune, lora_rank=2)
    images = torch.randn(4, *GREY)
    frozen = build(f"local-dir:{saved[1]}").features
    torch_models.start_training(model, torch_models.frozen_layers(model))
    torch_models.convert(model)
    assert torch.allclose(model.features(images), frozen(images), atol=1e-5)
    inside = trained(model.features)
    assert inside and all(("lora_" in name) == (finetune == "lora") for name in inside)
    assert choose_method(model, cross_entropy, images, torch.arange(4) % 3).batched


def test_a_whole_backbone_learns_more_slowly_than_its_head(saved):
    features, slopes = torch.randn(2, 8, requires_grad=True), []
    for finetune in ("head", "all"):
        scale = build(f"local-dir:{saved[1]}", finetune=finetune).features.scale
        slopes += torch.autograd.grad(scale(features)[:, 0].sum(), features)
    assert torch.allclose(slopes[1], pretrained.BACKBONE_PACE * slopes[0])


def test_what_is_wrong_is_named(saved, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"Did you mean timm/resnet18\.a1_in1k"):
        build("resnet18.a1_in1kk")
    with pytest.raises(InputError, match="needs grey or RGB images"):
        build("resnet18.a1_in1k", (12,))
    with pytest.raises(InputError, match="holds no model"):
        build(f"local-dir:{tmp_path}")
    with pytest.raises(InputError, match="lora-rank=256"):
        build(f"local-dir:{saved[1]}", finetune="lora", lora_rank=256)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"out of reach.*local-dir:"):
        build("resnet18.a1_in1k")
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match=r"pip install \".\[timm\]\""):
        build("resnet18.a1_in1k")
