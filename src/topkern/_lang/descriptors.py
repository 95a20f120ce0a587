"""The host's side of TMA descriptors."""

from typing import Any

from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor


class Describer:
    """Describes tensors that are laid out alike. Triton's checks cost as much as a launch, so they run once."""

    def __init__(self, shape: list[int], strides: list[int], block: list[int], layout: Any) -> None:
        self.settings = shape, strides, block, layout
        self.fields: dict[str, Any] | None = None

    def __call__(self, x: Tensor) -> TensorDescriptor:
        if self.fields is None:
            self.fields = vars(TensorDescriptor(x, *self.settings)) | {"base": None}
        descriptor = object.__new__(TensorDescriptor)
        vars(descriptor).update(self.fields, base=x)
        return descriptor
