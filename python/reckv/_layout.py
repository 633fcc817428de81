"""What a cache must know of a model."""

from dataclasses import dataclass, field

from reckv import _arguments, _dtypes, _native

_INT32 = range(1, 2**31)


@dataclass(frozen=True)
class KvLayout:
    num_layers: int
    num_heads: int
    head_dim: int
    dtype: _dtypes.DtypeName = "bf16"
    model_version: str = ""
    """Names the weights, or a Model's trunk. It or the option of that name is required."""
    arithmetic_version: int = 0
    """Raise it with every correction that changes K or V, and blocks computed the old way miss."""
    _inputs: tuple[int, int] = field(default=(0, 0), repr=False, compare=False, kw_only=True)
    """A Model's layer inputs, for the inputs codecs: their width and type."""


def to_native(layout: KvLayout) -> "_native.Layout":
    return (
        _arguments.whole("num_layers", layout.num_layers, _INT32),
        _arguments.whole("num_heads", layout.num_heads, _INT32),
        _arguments.whole("head_dim", layout.head_dim, _INT32),
        _arguments.choice("dtype", layout.dtype, _dtypes.NAMES),
        layout.model_version,
        _arguments.whole("arithmetic_version", layout.arithmetic_version, range(2**32)),
        *layout._inputs,
    )


def from_native(layout: "_native.Layout") -> KvLayout:
    layers, heads, head_dim, dtype, version, arithmetic, width, kind = layout
    return KvLayout(
        layers, heads, head_dim, _dtypes.NAMES[dtype], version, arithmetic, _inputs=(width, kind)
    )
