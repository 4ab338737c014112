"""What must hold across batch sizes, streams and graphs."""

import os
import subprocess
import sys

import nybble
import pytest
import torch
from torch import nn

from support import assert_is_product


def make(cols, rows, device="cuda", format="nvfp4"):
    return nybble.Linear.from_float(nn.Linear(cols, rows, device=device, dtype=torch.bfloat16), format)


def test_the_batch_invariant_switch(device):
    layer, x = make(2048, 384, device), torch.randn(200, 2048, device=device)
    x = x if device == "cpu" else x.half()
    assert nybble.set_batch_invariant(True) is False
    try:
        assert all(torch.equal(layer(x[:tokens]), layer(x)[:tokens]) for tokens in (1, 16, 64))
    finally:
        nybble.set_batch_invariant(False)
    assert not torch.equal(torch.cat([layer(row[None]) for row in x]), layer(x))


def test_the_trace_names_each_kind_of_call_once():
    script = "import nybble, torch; f = nybble.Linear(32, 8); [f(torch.ones(m, 32)) for m in (1, 1, 9)]"
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=os.environ | {"NYBBLE_TRACE": "1"}
    )
    lines = [line.rpartition(": cpu_")[0] for line in result.stderr.splitlines() if line.startswith("nybble")]
    assert lines == [f"nybble: nvfp4 8 x 32, {tokens} tokens of f32, activations auto" for tokens in (1, 9)]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 48])
def test_a_graph_outlives_larger_calls_and_new_weights(tokens):
    layer, x = make(4096, 1024), torch.randn(8192, 4096, device="cuda").bfloat16()
    layer(x[:tokens])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x[:tokens])
    layer(x)
    layer.load_state_dict(make(4096, 1024).state_dict())
    for _ in range(100):
        graph.replay()
        assert torch.equal(y, layer(x[:tokens]))
    assert_is_product(y, x[:tokens], layer)


@pytest.mark.gpu
def test_streams_whose_ctas_wait_for_each_other_share_nothing():
    layers = [make(8192, 2560) for _ in range(3)]
    inputs = [torch.randn(tokens, 8192, device="cuda").bfloat16() for tokens in (32, 128, 256)]
    expected = [layer(x) for layer, x in zip(layers, inputs, strict=True)]
    streams, results = [torch.cuda.Stream(priority=-i) for i in range(3)], []
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)  # So that all the calls are queued before any runs.
    for i in [0, 1, 2] * 100:
        with torch.cuda.stream(streams[i]):
            results.append((i, layers[i](inputs[i])))
    torch.cuda.synchronize()
    assert all(torch.equal(y, expected[i]) for i, y in results)


@pytest.mark.gpu
@pytest.mark.parametrize(("cols", "rows"), [(64, 32768), (32768, 64), (64, 32771)])
def test_more_than_two_billion_elements(cols, rows):
    layer, x = make(cols, rows), torch.randn(2**16 + 77, cols, device="cuda", dtype=torch.bfloat16)
    assert_is_product(layer(x)[-3:], x[-3:], layer)
