import os
import re

import pytest
import torch
import transformers
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from nybble import _core
from nybble._base import hub

HAS_GPU = torch.cuda.is_available() and _core.cuda_device_count() > 0


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("ranks") and 0 < torch.cuda.device_count() < 3:
        pytest.skip("needs a GPU for each rank")


def _may_skip(report):
    """Only missing hardware and an unreachable hub excuse a test."""
    if report.skipped and not re.match(
        r"Skipped: needs (a GPU|Hopper|the hub)", reason := str(report.longrepr[-1])
    ):
        report.outcome, report.longrepr = (
            "failed",
            f"skipped for another reason than hardware or the hub: {reason}",
        )
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _may_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _may_skip((yield))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _stock_generate(monkeypatch):
    """So that `model.generate` is the reference for `nybble.generate`, and not the same thing again."""
    monkeypatch.setenv("NYBBLE_FUSED", "0")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["nvfp4", "mxfp4", "mxfp8", "fp8", "fp8_tensor", "fp8_block"])
def format(request):
    return request.param


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A folder with a random, sharded model that has biases and a tied head."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=256,
        intermediate_size=384,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        attention_bias=True,
        tie_word_embeddings=True,
        initializer_range=0.06,
    )
    model = transformers.LlamaForCausalLM(config).bfloat16()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    folder = tmp_path_factory.mktemp("llama")
    model.save_pretrained(folder, max_shard_size="1MB")
    return folder


@pytest.fixture(scope="session")
def encoder():
    """A real pretrained model. NYBBLE_TEST_ENCODER names a local copy, for machines without a network."""
    return os.environ.get("NYBBLE_TEST_ENCODER", "sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture(scope="session")
def language_model():
    """The demo's model; likewise with NYBBLE_TEST_LANGUAGE_MODEL. Not every mirror of the hub has it."""
    name = os.environ.get("NYBBLE_TEST_LANGUAGE_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
    try:
        hub.resolve(name)
    except _core.Error as error:
        if not isinstance(error.__cause__, LocalEntryNotFoundError | HfHubHTTPError):
            raise
        pytest.skip(f"needs the hub: {error}")
    return name


@pytest.fixture(scope="session")
def distilgpt2(tmp_path_factory):
    name, folder = "distilbert/distilgpt2", tmp_path_factory.mktemp("distilgpt2")
    transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


@pytest.fixture(params=["language_model", "distilgpt2"])
def real_model(request):
    return request.getfixturevalue(request.param)
