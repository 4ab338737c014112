"""The vLLM plugin; see docs/vllm.md."""
