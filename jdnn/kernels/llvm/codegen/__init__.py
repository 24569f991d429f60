"""From tiles to LLVM IR. `loop_nest` is the way in for a product, and `copy` for a reorder or a shuffle.

Calling a function or a method here writes instructions at the function's current place, and ``with f.loop(...)`` and
``with f.when(...)`` write the loop or the branch round their block. Constructors and iterators write nothing.
"""
