"""Attention: the workload, and the shapes that are measured."""

from __future__ import annotations

from dataclasses import dataclass, replace

from benchmarks.workloads import KINDS, Workload, assert_close, dims, random
from jdnn.cli.bench_attention import one_head


@dataclass(frozen=True)
class Attention(Workload):
    """With the `direction` "gradient", the result and the gradients of the query, key and value.

    Attributes:
        query: Batch, length, heads and features.
        cache: The length and the heads of the keys, if they are not the query's.
        streaming: Whether the keys and values come from memory, as those of a model's many layers do.
    """

    query: tuple[int, int, int, int]
    cache: tuple[int, int] | None = None
    causal: bool = False
    kind: str = "f32"
    direction: str = "forward"
    streaming: bool = False
    op = "attention"

    @property
    def key(self):
        return (self.query[0], *self.cache, self.query[3]) if self.cache else self.query

    @property
    def name(self):
        details = f" on {dims(self.key)}" * bool(self.cache) + " causal" * self.causal + " from memory" * self.streaming
        return f"{self.kind} attention {dims(self.query)}{details} {self.direction}"

    @property
    def family(self):
        return self.op, self.kind, self.direction, self.cache is None

    @property
    def flops(self):
        batch, length, heads, features = self.query
        products = 2 if self.direction == "forward" else 7
        return products * 2 * batch * length * heads * features * self.key[1] // (1 + self.causal)

    @property
    def rotated_nbytes(self):
        batch, length, heads, features = self.key
        return 2 * batch * length * heads * features * KINDS[self.kind][0].itemsize

    @property
    def nbytes(self):
        batch, length, heads, features = self.query
        return self.rotated_nbytes + 2 * batch * length * heads * features * KINDS[self.kind][0].itemsize

    @property
    def arrays(self):
        """The query, key and value, and the result's cotangent."""
        shapes = (self.query, self.key, self.key, self.query)
        return self.shared("arrays", lambda: [random(s, KINDS[self.kind][0], i) for i, s in enumerate(shapes)])

    def check(self, got, tf32=False):
        """`got` is the result, or the query's gradient. The last head is checked."""
        expected = one_head(*(x[-1, :, -1] for x in self.arrays), self.causal)[self.direction == "gradient"]
        assert_close(got[-1, :, -1], expected, 2e-4 if self.kind == "f32" and not tf32 else 0.25)


WHOLE = (Attention((32, 128, 12, 32)), Attention((8, 512, 12, 64)), Attention((1, 2048, 16, 64), causal=True))
SHORT, LONG = (Attention((1, length, 2, 32), causal=True) for length in (512, 5120))


def forward(kind):
    caches = [((1, 1, 15, 64), 5), ((1, 1, 32, 128), 8)]
    decoding = [Attention(q, (n, heads), streaming=n > 256) for n in (256, 4096) for q, heads in caches]
    return [replace(w, kind=kind) for w in (*decoding, *WHOLE)]


def gradients(kind):
    return [replace(w, kind=kind, direction="gradient") for w in WHOLE]
