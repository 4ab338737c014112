"""Runs in vLLM's own environment. Each line of standard input is a job in JSON, answered by its exit status.

vLLM takes long to import, so it is imported once, and each engine runs in a child.
"""

import json
import multiprocessing
import os
import sys
from pathlib import Path

import vllm
import vllm.v1.engine.llm_engine
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

SMALL = {
    "max_model_len": 384,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 192,
    "kv_cache_memory_bytes": 1 << 27,
    "disable_log_stats": False,
}
SMALL_ON_GPU = {
    "gpu_memory_utilization": 0.02,  # With the cache's size given, this is only what must be free.
    "kernel_config": {"enable_jit_warmup": False},
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
}


def say_scales(method, layer, stock=BaseKVCacheMethod.process_weights_after_loading):
    """A cache in 16 bits drops them here."""
    print(f"cache scales: {layer.k_scale.item()} {layer.v_scale.item()}", flush=True)
    stock(method, layer)


def start(options):
    BaseKVCacheMethod.process_weights_after_loading = say_scales
    usual = SMALL | ({"enforce_eager": True, "block_size": 32} if current_platform.is_cpu() else SMALL_ON_GPU)
    config = json.loads((Path(options["model"]) / "config.json").read_text())
    registry = vllm.ModelRegistry  # A class that is already imported is not inspected in a second process.
    for name in set(config["architectures"]) & set(registry.get_supported_archs()):
        registry.register_model(name, registry.models[name].load_model_cls())
    if not current_platform.is_cpu():
        options["additional_config"] = options.get("additional_config", {}) | {
            "gdn_prefill_backend": "triton"
        }
    return vllm.LLM(**usual | options)


def serve(llm, job):
    """A request joins before its step. At the step `preempts`, all that are running lose their caches."""
    engine, answers, step = llm.llm_engine, {}, 0
    adapter = LoRARequest("adapter", 1, job["adapter"]) if job.get("adapter") else None
    while len(answers) < len(job["requests"]):
        for index, request in enumerate(job["requests"]):
            if request["step"] == step:
                settings = vllm.SamplingParams(
                    temperature=0, max_tokens=request["tokens"], logprobs=5, ignore_eos=True
                )
                prompt = {"prompt_token_ids": request["prompt"]}
                engine.add_request(str(index), prompt, settings, lora_request=adapter)
        if step == job["preempts"]:
            engine.reset_prefix_cache(reset_running_requests=True)
        outputs = engine.step() if engine.has_unfinished_requests() else []
        answers |= {int(output.request_id): output for output in outputs if output.finished}
        step += 1
    return [answers[index] for index in sorted(answers)]


def run(job):
    with open(job["log"], "w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    os.environ.update(job["environment"])
    llm = start(job["options"])
    answers = [
        {
            "tokens": list(answer.outputs[0].token_ids),
            "text": answer.outputs[0].text,
            "best": [
                [(token, own.logprob) for token, own in best.items()] for best in answer.outputs[0].logprobs
            ],
            "cached": answer.num_cached_tokens,
        }
        for answer in serve(llm, job)
    ]
    counts = {metric.name: metric.value for metric in llm.get_metrics() if hasattr(metric, "value")}
    Path(job["answer"]).write_text(json.dumps({"requests": answers, "counts": counts}))
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(0)  # An orderly shutdown takes seconds.


if __name__ == "__main__":
    load_general_plugins()
    with open(int(sys.argv[1]), "w", buffering=1) as statuses:
        for line in sys.stdin:
            child = multiprocessing.get_context("fork").Process(target=run, args=[json.loads(line)])
            child.start()
            child.join(600)
            child.kill()
            print(child.exitcode, file=statuses)
