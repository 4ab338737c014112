"""The files that take the place of calibration."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from nybble._core import Error, Recipe
from nybble._quantize.imported import paroquant, s2_pro
from nybble._quantize.imported.s2_pro import File
from nybble._quantize.packing import Outcome


class Imported(NamedTuple):
    scaling_report: File = None
    learned_rounding: File = None
    rotations: File = None

    def apply(
        self,
        recipes: Mapping[str, Recipe],
        tensor_of: Callable[[str], Tensor],
        search: bool,
        device: str | None,
    ) -> Outcome:
        """Rounds the layers that the files speak of."""
        if not self.rotations:
            return s2_pro.apply_files(recipes, tensor_of, self.scaling_report, self.learned_rounding)
        if self.scaling_report or self.learned_rounding:
            raise Error("expected ParoQuant's rotations or S2-Pro's files, found both")
        return paroquant.apply_rotations(recipes, tensor_of, self.rotations, search, device)
