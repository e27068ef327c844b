"""The operators, by family. Importing this fills the table."""

from crosstie.plugins.torch.operators import elementwise, images, indexing, making, norms, products, reductions, shapes

__all__ = ["elementwise", "images", "indexing", "making", "norms", "products", "reductions", "shapes"]
