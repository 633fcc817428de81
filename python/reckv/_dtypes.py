"""The floating-point types that RecKV stores, and what other libraries call them."""

from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

if TYPE_CHECKING:
    import torch

DtypeName: TypeAlias = Literal["bf16", "fp16", "fp32"]


class Dtype(NamedTuple):
    name: DtypeName
    torch_name: str
    safetensors_name: str


# The extension takes a type as its index here, so the order is that of the C++ enum DType.
DTYPES = (
    Dtype("bf16", "bfloat16", "BF16"),
    Dtype("fp16", "float16", "F16"),
    Dtype("fp32", "float32", "F32"),
)
NAMES = [dtype.name for dtype in DTYPES]


def by_torch_dtype() -> dict["torch.dtype", Dtype]:
    import torch  # PyTorch is optional, so importing reckv must not import it.

    return {getattr(torch, dtype.torch_name): dtype for dtype in DTYPES}
