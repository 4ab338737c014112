"""The vLLM plugin; see docs/vllm.md."""


def register() -> None:
    """The entry point, which vLLM calls in each of its processes."""
    from . import _config  # noqa: F401
