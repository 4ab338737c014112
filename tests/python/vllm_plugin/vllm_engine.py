"""Runs in vLLM's own environment, for test_vllm.py: takes a JSON request, and a file for the answer."""

import json
import sys
from pathlib import Path

import vllm

if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    small = {"max_model_len": 64, "max_num_seqs": 2, "kv_cache_memory_bytes": 1 << 27, "enforce_eager": True}
    engine = vllm.LLM(**small | request["options"])
    settings = vllm.SamplingParams(temperature=0, max_tokens=12, prompt_logprobs=0, ignore_eos=True)
    (result,) = engine.generate({"prompt_token_ids": request["prompt"]}, settings)
    scores = [next(iter(entry.values())).logprob for entry in result.prompt_logprobs[1:]]
    answer = {"scores": scores, "tokens": list(result.outputs[0].token_ids), "text": result.outputs[0].text}
    Path(sys.argv[2]).write_text(json.dumps(answer))
