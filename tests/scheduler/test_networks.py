import sys

import pytest
import torch
from safetensors.torch import save_file

from sojourn.errors import InputError
from sojourn.scheduler import SHIPPED
from sojourn.scheduler.policies import networks
from sojourn.scheduler.policies.learned import load_actor, save_actor
from sojourn.scheduler.policies.networks import FEATURES, Mamba2, Network, Shape
from sojourn.storage import weight_files


def block():
    torch.manual_seed(0)
    made = Mamba2(64, d_state=16, headdim=32)
    for parameter in made.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return made


@pytest.mark.parametrize("length", [1, 31, 100])
def test_the_block_equals_that_of_transformers(length):
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer

    config = Mamba2Config(
        hidden_size=64, state_size=16, head_dim=32, num_heads=4, n_groups=1, chunk_size=16
    )
    ours, theirs, inputs = block(), Mamba2Mixer(config, 0), torch.randn(2, length, 64)
    theirs.load_state_dict(ours.state_dict())
    assert torch.allclose(ours(inputs)[0], theirs(inputs), atol=1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="mamba-ssm needs a GPU")
def test_the_block_equals_that_of_mamba_ssm():
    theirs = pytest.importorskip("mamba_ssm").Mamba2(64, 16, headdim=32, use_mem_eff_path=False)
    ours, inputs = block(), torch.randn(2, 100, 64)
    theirs.load_state_dict(ours.state_dict())
    expected = theirs.cuda()(inputs.cuda()).cpu()
    assert torch.allclose(ours(inputs)[0], expected, atol=1e-2)
    assert torch.allclose(ours.cuda()(inputs.cuda())[0].cpu(), expected, atol=1e-2)


@pytest.mark.parametrize(
    "error", ["ImportError('undefined symbol')", "OSError", "RuntimeError", "SystemExit"]
)
def test_a_mamba_ssm_that_does_not_import_is_passed_over(tmp_path, monkeypatch, caplog, error):
    ours, inputs = block(), torch.randn(2, 40, 64)
    expected = ours(inputs)[0]
    (tmp_path / "mamba_ssm.py").write_text(f"raise {error}")
    monkeypatch.syspath_prepend(tmp_path)
    for name in [name for name in sys.modules if name.startswith("mamba_ssm")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(networks, "_has_kernels", networks._has_kernels.__wrapped__)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    assert torch.equal(ours(inputs)[0], expected)
    assert "mamba-ssm does not import" in caplog.text


@pytest.mark.parametrize("encoder", ["mamba", "lstm", "transformer"])
def test_arrivals_continue_the_scan(encoder):
    network, inputs = Network(Shape(encoder)), torch.randn(1, 75, FEATURES)
    state, parts = None, []
    for part in inputs.split([40, 1, 1, 33], dim=1):
        _, outputs, state = network(part, state)
        parts.append(outputs)
    assert torch.allclose(torch.cat(parts, dim=1), network(inputs)[1], atol=1e-4)
    assert not torch.allclose(parts[1], network(inputs[:, 40:41])[1], atol=1e-4)  # without state


def test_a_policy_file_round_trips_and_the_shipped_ones_are_small(tmp_path):
    network, inputs = Network(Shape("lstm", 1, 32)), torch.randn(1, 3, FEATURES)
    save_actor(network, tmp_path / "p")
    assert torch.allclose(load_actor(tmp_path / "p")(inputs)[1], network(inputs)[1])
    assert 0 < sum(path.stat().st_size for path in SHIPPED.iterdir()) < 2e6


def test_a_file_that_does_not_fit_is_refused(tmp_path):
    (tmp_path / "text").write_text("hello")
    save_file({"w": torch.zeros(1)}, tmp_path / "other")
    weight_files.save(tmp_path / "mislabelled", "policy", Network(Shape()), {"width": 32})
    for name, cause in (
        ("text", "Cannot read"),
        ("other", "not a policy"),
        ("mislabelled", "not fit"),
    ):
        with pytest.raises(InputError, match=cause):
            load_actor(tmp_path / name)
