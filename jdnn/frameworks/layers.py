"""The activation that a layer fuses into its product."""

from __future__ import annotations

from collections.abc import Sequence

from jdnn.core.epilogue import PostOp, Step


def as_steps(activation: PostOp | Sequence[PostOp] | None) -> tuple[Step, ...]:
    """A layer's `activation` argument in a form that can be static."""
    chain = () if activation is None else activation if isinstance(activation, list | tuple) else (activation,)
    steps = tuple(op.step for op in chain if isinstance(op, PostOp) and not op.operands)
    if len(steps) != len(chain):
        raise TypeError(
            f"activation must be a post-op without operands, such as post.relu(), or a list of them, got "
            f"{activation!r}: a post-op with an operand goes to the call's post_ops"
        )
    return steps


def chain(activation: tuple[Step, ...], post_ops: Sequence[PostOp]) -> list[PostOp]:
    if not isinstance(post_ops, list | tuple):
        raise TypeError(f"post_ops must be a list of post-ops, such as [post.add(residual)], got {post_ops!r}")
    return [*map(PostOp, activation), *post_ops]
