"""What a serving engine asks of the decoder, without one: states in a pool, and angles for each row."""

import pytest
import torch
from fused_families import CASES, packed_and_dequantised
from nybble import Decoder, Error, _core
from nybble._runtime.network import Network

PROMPT, STEPS, SLOTS = 5, 4, 23


def pool_of(states, inputs, slots, dtype):
    """A slot has both kinds side by side, and everything else is NaN."""
    sizes = [states[0].numel() * dtype.itemsize, 3 * inputs[0, 0].nbytes, 64]
    parts = torch.full((SLOTS, sum(sizes)), 255, dtype=torch.uint8, device=states.device).split(sizes, 1)
    pooled = (
        parts[0].view(dtype).unflatten(1, states.shape[2:]),
        parts[1].view(inputs.dtype).unflatten(1, (3, -1)),
    )
    pooled[0][slots] = states[:, 0].to(dtype)
    pooled[1][slots] = inputs[:, [position % 4 for position in range(PROMPT - 3, PROMPT)]]
    return (*pooled, slots)


@pytest.mark.parametrize("case", ["qwen3_next", "qwen3_5"])
@pytest.mark.parametrize(
    ("sequences", "state_type"), [(2, torch.float32), (2, torch.bfloat16), (19, torch.bfloat16)]
)
@torch.no_grad()
def test_steps_on_a_pool_agree_with_the_decoders_own_cache(case, sequences, state_type, device, tmp_path):
    model, _ = packed_and_dequantised(*CASES[case], tmp_path, device, torch.bfloat16)
    capacity, network = PROMPT + STEPS, Network(model)
    decoder = Decoder.from_model(model, capacity=capacity, sequences=sequences)
    x = torch.randn(sequences, capacity, 256, generator=torch.Generator().manual_seed(0)).to(
        model.device, model.dtype
    )
    decoder.prefill(list(x[:, :PROMPT]))
    slots = torch.randperm(SLOTS, device=device, dtype=torch.int32)[:sequences]
    pools = [pool_of(*own, slots, state_type) for own in decoder.cache.delta]
    pages = [(keys.clone(), values.clone(), None) for keys, values, _ in decoder.cache.attention]
    ((kind, rotary),) = network.rotary(capacity).items()
    by_row = rotary._replace(
        cos=rotary.cos.new_empty(sequences, 32), sin=rotary.sin.new_empty(sequences, 32), by_row=True
    )
    engine = Decoder.of(network, {kind: by_row}, capacity)._current()

    lengths = decoder.cache.lengths.clone()
    lengths[0] = -1  # It only pads the batch.
    before = [pool[slots[0]].clone() for pool in pools[0][:2]]
    for position in range(PROMPT, capacity):
        by_row.cos[:], by_row.sin[:] = rotary.cos[position], rotary.sin[position]
        found = torch.empty_like(x[:, 0])
        engine.run(_core.Cache(pages, pools, lengths, capacity), x[:, position], found, None)
        expected = decoder.step(x[:, position])
        errors = (found - expected)[1:].float().norm(dim=1) / expected[1:].float().norm(dim=1)
        assert errors.median() <= (0 if state_type == torch.float32 else 0.02)
        lengths[1:] += 1
    assert all(map(torch.equal, before, [pool[slots[0]] for pool in pools[0][:2]]))
    assert pools[0][0].isnan().flatten(1).all(1).sum() == SLOTS - sequences

    pools[0] = pools[0][0].mT, *pools[0][1:]
    with pytest.raises(Error, match="expected the states as"):
        engine.run(_core.Cache(pages, pools, lengths, capacity), x[:, 0], found, None)
