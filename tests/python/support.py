import torch
from nybble import _cli, _core, _hub


def run(*arguments):
    """The `nybble` command, in this process. Returns its exit code."""
    return _core.run_cli([str(argument) for argument in arguments], _hub.resolve, _cli._generate)


def quantized(source, folder, format):
    assert run("quantize", source, folder / format, "--format", format) == 0
    return folder / format


def converted(source, to):
    target = source.with_name(f"{source.name}-{to}")
    assert run("convert", source, target, "--to", to) == 0
    return target


def assert_is_product(y, x, layer):
    """Each element is the FP64 product, but for one rounding and F32 sums."""
    weight, x = layer.dequantize().double(), x.double()
    bias = 0 if layer.bias is None else layer.bias.double()
    exact = x @ weight.T + bias
    allowed = exact.abs() * torch.finfo(y.dtype).eps / 2 + (x.abs() @ weight.abs().T + abs(bias)) * 2**-16
    assert y.shape == exact.shape
    assert ((y.double() - exact).abs() <= allowed).all()


def relative_error(found, expected):
    found, expected = found.double().cpu(), expected.double().cpu()
    return ((found - expected).norm() / expected.norm()).item()
