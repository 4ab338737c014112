"""Real vLLM engines, compared with Transformers on the dequantised weights."""

import json
import os
import random
import subprocess
import sys
from functools import cache
from pathlib import Path

import nybble
import torch

HERE = Path(__file__).parent
PYTHON = os.environ.get("NYBBLE_TEST_VLLM", sys.executable)
ON_GPU = torch.cuda.is_available()
FUSED, LAYERED = "decode batches run on the fused decoder", "every batch runs layer by layer: "
# On the CPU only this layout lets the fused decoder run.
PLAIN_PAGES = {} if ON_GPU else {"worker_extension_cls": "plain_pages.Extension"}


def traffic(vocabulary=96):
    """Requests of different lengths that join and leave. Three share a prefix, and the last has to wait."""
    draw = random.Random(0)
    prefix, short, other = ([draw.randrange(3, vocabulary) for _ in range(count)] for count in (330, 9, 40))
    plan = [
        (0, prefix, 24),
        (0, short[:1], 30),
        (9, prefix + short, 9),
        (10, other, 20),
        (10, prefix[:323], 12),
    ]
    return [{"step": step, "prompt": prompt, "tokens": tokens} for step, prompt, tokens in plan]


@cache
def _server():
    statuses, theirs = os.pipe()
    path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    settings = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "PYTHONPATH": path}
    settings |= {"VLLM_USE_FLASHINFER_SAMPLER": "0", "NYBBLE_FUSED": "1"}
    process = subprocess.Popen(
        [PYTHON, HERE / "vllm_engine.py", str(theirs)],
        stdin=subprocess.PIPE,
        pass_fds=[theirs],
        env=os.environ | settings,
        text=True,
    )
    os.close(theirs)
    return process, os.fdopen(statuses)


def served(folder, requests=None, adapter=None, environment=None, **options):
    """The answer, or None, and the engine's log."""
    job = {
        "options": {"model": str(folder), "quantization": "nybble", "skip_tokenizer_init": True} | options,
        "requests": requests or traffic(),
        "preempts": 19,
        "adapter": adapter and str(adapter),
        "environment": environment or {},
        "answer": str(folder.with_name("answer.json")),
        "log": str(folder.with_name("engine.log")),
    }
    process, statuses = _server()
    print(json.dumps(job), file=process.stdin, flush=True)
    has_run = statuses.readline() == "0\n"
    return json.loads(Path(job["answer"]).read_text()) if has_run else None, Path(job["log"]).read_text()


@torch.no_grad()
def errors_of(reference, requests, answer):
    """For each request and new token, the mean over its five best log-probabilities."""
    errors = []
    for request, own in zip(requests, answer["requests"], strict=True):
        ids = torch.tensor([request["prompt"] + own["tokens"]])
        expected = reference(ids, use_cache=False).logits[0, len(request["prompt"]) - 1 : -1].log_softmax(-1)
        tokens, found = torch.tensor([best[:5] for best in own["best"]]).unbind(-1)
        errors.append((expected.gather(1, tokens.long()) - found).abs().mean(1))
    return errors


def check(folder, reference=None, requests=None, allowed=0.05, activations="auto", **options):
    requests = requests or traffic()
    additional = {"nybble": {"activations": activations}}
    answer, log = served(folder, requests, additional_config=additional, **options)
    assert answer, log[-12000:]
    reference = reference or nybble.from_pretrained(folder, activations=activations, dtype=torch.float32)
    errors = errors_of(reference, requests, answer)
    print(f"mean error: {torch.cat(errors).mean():.4f}")
    assert torch.cat(errors).mean() < allowed, errors
    assert all(own.median() < 2 * allowed for own in errors), (
        errors
    )  # A router's choice may flip on rounding.
    return answer, log


def route_in(log):
    """What the plugin says of its path."""
    return [line.partition("nybble: ")[2] for line in log.splitlines() if FUSED in line or LAYERED in line]
