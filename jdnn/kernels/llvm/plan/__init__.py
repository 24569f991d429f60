"""Pure functions from a problem and a machine to tiles. Nothing here knows of LLVM or looks at the host.

`product.plan` is the way in for a product: it orients the `Gemm`, takes the first `Arithmetic` that applies, and has
`register_tile` and `blocking` choose the sizes. `copy_tiling.plan` does the same for a reorder or a shuffle.
"""
