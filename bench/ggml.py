"""ggml's MXFP4 product, through its C interface."""

import ctypes
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_F32, _MXFP4 = 0, 39


class _Parameters(ctypes.Structure):
    _fields_ = ("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool)


class Ggml:
    """`folder` has libggml-base.so and libggml-cpu.so."""

    def __init__(self, folder: Path) -> None:
        self._library = [
            ctypes.CDLL(f"{folder}/libggml-{n}.so", ctypes.RTLD_GLOBAL) for n in ("base", "cpu")
        ][-1]
        self._backend = self._call("backend_cpu_init")
        self._call("backend_cpu_set_n_threads", self._backend, torch.get_num_threads())
        features = "avx2", "avx512", "avx512_vnni"
        self.features = [name for name in features if getattr(self._library, f"ggml_cpu_has_{name}")()]

        # llama.cpp loads weights into the first of these that takes them, which reorders them.
        registry = self._call("backend_cpu_reg")
        address = self._call("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
        extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address.value or 0)
        kinds = extras(self._call("backend_reg_dev_get", registry, 0))
        self.kinds = {"plain": self._call("backend_cpu_buffer_type")}
        for index in range(8 if self.features else 0):  # A build without AVX2 has no such order.
            if not kinds[index]:
                break
            if b"REPACK" in (
                c_char_p(self._call("backend_buft_name", c_void_p(kinds[index])).value).value or b""
            ):
                self.kinds["repacked"] = c_void_p(kinds[index])

    def weights(self, dense: Tensor, kind: str, copies: int) -> list[c_void_p]:
        (rows, cols), context = dense.shape, self._context()
        blocks = torch.empty(rows, cols // 32 * 17, dtype=torch.uint8)
        self._call("quantize_chunk", _MXFP4, dense.data_ptr(), blocks.data_ptr(), 0, rows, cols, 0)
        tensors = [self._call("new_tensor_2d", context, _MXFP4, cols, rows) for _ in range(copies)]
        self._call("backend_alloc_ctx_tensors_from_buft", context, self.kinds[kind])
        for tensor in tensors:
            self._call("backend_tensor_set", tensor, blocks.data_ptr(), 0, blocks.nbytes)
        return tensors

    def products(self, weights: list[c_void_p], x: Tensor, y: Tensor) -> Callable[[], object]:
        """One graph that multiplies `x` by each weight. It runs once now, and leaves a result in `y`."""
        context = self._context()
        graph, tensor = (
            self._call("new_graph", context),
            self._call("new_tensor_2d", context, _F32, *x.shape[::-1]),
        )
        results = [self._call("mul_mat", context, weight, tensor) for weight in weights]
        for result in results:
            self._call("build_forward_expand", graph, result)
        self._call("backend_alloc_ctx_tensors", context, self._backend)
        self._call("backend_tensor_set", tensor, x.data_ptr(), 0, x.nbytes)
        self._call("backend_graph_compute", self._backend, graph)
        self._call("backend_tensor_get", results[0], y.data_ptr(), 0, y.nbytes)
        return lambda: self._call("backend_graph_compute", self._backend, graph)

    def _context(self) -> c_void_p:
        return self._call("init", _Parameters(1 << 20, None, True))

    def _call(self, name: str, *arguments: Any) -> c_void_p:
        function = getattr(self._library, f"ggml_{name}")
        function.restype = c_void_p
        return c_void_p(function(*(c_int64(a) if isinstance(a, int) else a for a in arguments)))
