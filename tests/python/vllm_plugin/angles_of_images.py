"""Runs in vLLM's own environment. It fails unless the plugin turns an image's tokens as vLLM does."""

import torch
from nybble._vllm.angles import Angles
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding import get_rope

for interleaved in (False, True):
    axes = {"mrope_section": [12, 10, 10], "mrope_interleaved": interleaved}
    with set_current_vllm_config(VllmConfig()):
        theirs = get_rope(64, 256, rope_parameters={"rope_type": "default", "rope_theta": 100.0} | axes)
    positions, queries = torch.arange(15).view(3, 5) * 37 % 200, torch.linspace(-1, 1, 320).view(5, 64)
    (angles := Angles(theirs, 256, 5)).look_up(positions)
    (cos, sin, *_), (x, y) = angles.rotary, queries.chunk(2, 1)
    expected, _ = theirs.forward_native(positions, queries.clone(), queries.clone())
    torch.testing.assert_close(torch.cat([x * cos - y * sin, y * cos + x * sin], 1), expected)
