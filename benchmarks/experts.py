"""Experts: the workload, and the shapes that are measured."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from benchmarks.workloads import F32, Matmul, Workload, assert_close, dims, random, sample


@dataclass(frozen=True)
class Experts(Workload):
    """`m` tokens, each by one of `experts` matrices ``[k, n]``, which come from memory.

    Attributes:
        routing: "even", or "skewed" by Zipf's law.
        form: "ragged_dot" on sorted tokens, or "vmap" over the index of each token's expert.
    """

    m: int
    experts: int
    k: int
    n: int
    kind: str
    routing: str
    form: str
    op = "experts"
    streaming = True

    @property
    def name(self):
        return f"{self.kind} {self.form} {self.m} by {dims((self.experts, self.k, self.n))} {self.routing}"

    @property
    def dense(self):
        """The product of equal work."""
        return Matmul(self.m, self.k, self.n, self.kind)

    @property
    def baselines(self):
        return [("dense", "jdnn", self.dense)]

    @property
    def weights_key(self):
        return self.experts, self.k, self.n, self.kind

    @property
    def flops(self):
        return self.dense.flops

    @property
    def rotated_nbytes(self):
        return self.experts * self.dense.rotated_nbytes

    @property
    def nbytes(self):
        """Those of the experts that are used."""
        return len(set(self.chosen)) * self.dense.rotated_nbytes

    @property
    def chosen(self):
        """Each token's expert."""
        rng, odds = np.random.default_rng(0), 1 / np.arange(1, self.experts + 1)
        if self.routing == "even":
            chosen = rng.permutation(self.m) % self.experts
        else:
            chosen = rng.choice(self.experts, self.m, p=odds / odds.sum())
        return (np.sort(chosen) if self.form == "ragged_dot" else chosen).astype(np.int32)

    def routes(self, shift):
        """The call's operand, with each expert's tokens moved on by `shift` experts, so that all are read in time."""
        chosen = (self.chosen + shift) % self.experts
        return np.bincount(chosen, minlength=self.experts).astype(np.int32) if self.form == "ragged_dot" else chosen

    @property
    def stack(self):
        """The values or codes, and for codes their scales."""
        shape, groups = (self.experts, self.k, self.n), (self.experts, self.k // self.dense.group, self.n)
        scale = 0.01 + 0.002 * np.abs(random(groups, F32, 2)) if self.dense.scaled else None
        return self.shared("stack", lambda: random(shape, self.dense.types[1], 1)), scale

    def check(self, got, tf32=False):
        (values, scale), rows, columns = self.stack, sample(self.m), sample(self.n)
        weights = values[..., columns][self.chosen[rows]].astype(np.float64)
        if scale is not None:
            weights *= np.repeat(scale[..., columns][self.chosen[rows]], self.dense.group, axis=1)
        assert_close(got[np.ix_(rows, columns)], np.einsum("mk,mkn->mn", self.dense.src[rows], weights), 2e-4)


def workloads(form):
    return [
        Experts(m, experts, k, n, kind, routing, form)
        for k, n in ((1024, 512), (2048, 768))
        for experts in (8, 64)
        for kind in ("f32", "f32w4")
        for m in (1, 32, 512)
        for routing in ("even", "skewed")[: 1 + (m > 1)]
    ]
