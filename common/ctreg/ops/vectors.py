"""Element-wise algebra on fields of 3-vectors."""

from collections.abc import Sequence

from torch import Tensor


def compute_cross_product(a: Sequence[Tensor], b: Sequence[Tensor]) -> list[Tensor]:
    """Compute the components of `a` × `b`, each a sequence of three component tensors."""
    return [(a[i] * b[j]).addcmul_(a[j], b[i], value=-1) for i, j in ((1, 2), (2, 0), (0, 1))]


def compute_dot_product(a: Sequence[Tensor], b: Sequence[Tensor]) -> Tensor:
    """Compute `a` · `b`, each a sequence of three component tensors."""
    return (a[0] * b[0]).addcmul_(a[1], b[1]).addcmul_(a[2], b[2])


def compute_norms(vectors: Tensor, dim: int = 1) -> Tensor:
    """Compute the Euclidean norms of the 3-`vectors` along `dim`, which is kept. On a CPU, `Tensor.norm` is slower."""
    components = vectors.split(1, dim)
    return compute_dot_product(components, components).sqrt_()
