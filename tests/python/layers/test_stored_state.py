"""What users have stored opens whole. tests/data/pickles-1 is as the first release wrote it, and never
changes.

Its calls.pt holds an input for each module, and the output that the module gave then.
"""

import copy
from pathlib import Path

import nybble
import pytest
import torch

DATA = Path(__file__).parents[2] / "data" / "pickles-1"
CALLS = torch.load(DATA / "calls.pt")
STATES = torch.load(DATA / "state_dicts.pt")


def unpickled(name):
    return torch.load(DATA / name, weights_only=False)


def assert_computes_as_it_did(module, name):
    inputs, expected = CALLS[name]
    with torch.no_grad():
        found = module(*inputs)
    torch.testing.assert_close(getattr(found, "logits", found), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", STATES)
def test_a_pickled_module_keeps_its_weights_and_its_results(name):
    module = unpickled("modules.pt")[name]
    assert_computes_as_it_did(module, name)
    assert_computes_as_it_did(copy.deepcopy(module), name)
    state = module.state_dict()
    assert all(torch.equal(state[key], value) for key, value in STATES[name].items())


@pytest.mark.parametrize("name", STATES)
def test_a_state_dict_loads_strictly(name):
    module = unpickled("modules.pt")[name]
    module.load_state_dict({k: v * 0 if k.endswith("codes") else v for k, v in STATES[name].items()})
    assert not torch.equal(module(*CALLS[name][0]), CALLS[name][1])
    module.load_state_dict(STATES[name])
    assert_computes_as_it_did(module, name)


def test_a_pickled_layer_without_values_can_be_filled():
    layer = unpickled("modules.pt")["meta"]
    layer.load_state_dict(STATES["nvfp4"], assign=True)
    assert_computes_as_it_did(layer, "nvfp4")


def test_a_pickled_model_runs_and_saves_in_its_dialect(tmp_path):
    model = unpickled("others.pt")["model"]
    assert_computes_as_it_did(model, "model")
    model.save_pretrained(tmp_path)
    assert (tmp_path / "hf_quant_config.json").exists()
    assert_computes_as_it_did(nybble.from_pretrained(tmp_path), "model")


def test_a_pickled_decoder_goes_on_from_its_cache():
    stored = torch.load(DATA.with_name("pickles-2") / "decoder.pt", weights_only=False)
    with torch.no_grad():
        torch.testing.assert_close(stored["decoder"].step(stored["x"]), stored["y"], rtol=1e-5, atol=1e-5)


def test_pickled_adapters_reports_and_blocks_open():
    others = unpickled("others.pt")
    assert_computes_as_it_did(others["adapted"], "adapted")
    assert others["report"].as_dict()["total"]["weights"] == 9216
    assert others["checks"]["0.base_layer"].checked == 1
    assert isinstance(others["block"], nybble.Block)
    assert isinstance(others["block"].mlp_norm, nybble.Norm)
