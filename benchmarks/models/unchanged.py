"""What `accelerate` itself costs: against a model that was written for jdnn, and against leaving a model alone."""

from __future__ import annotations

from dataclasses import dataclass, replace

from benchmarks.language_model import LanguageModel
from benchmarks.models.base import Inference


@dataclass(frozen=True)
class PlainLlama(LanguageModel):
    """The Llama of `examples` in plain JAX, or with `written` the one for jdnn, in one of `checkpoint.FORMATS`."""

    source: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    weights: str = "int4"
    written: bool = False
    op = "plain_llama"
    turn = Inference.turn

    @property
    def kind(self):
        return self.weights

    @property
    def name(self):
        return f"{self.weights} {super().name}"

    @property
    def family(self):
        return self.name

    @property
    def baselines(self):
        return [] if self.written else [("written", "jdnn", replace(self, written=True))]


@dataclass(frozen=True)
class Small(Inference):
    """One of the tests' models, which come from every framework, with random weights."""

    model: str
    width: int
    length: int
    kind = "f32"
    turn = 0.05

    @property
    def name(self):
        return f"f32 {self.model} of width {self.width} and length {self.length}"

    @property
    def program(self):
        return self.shared("program", self._build)

    def _build(self):
        import pytest

        from tests.support import models

        try:
            apply, params, x = models.MODELS[self.model](self.width, self.length)
        except pytest.skip.Exception as skipped:  # it is no `Exception`, and would end the run
            raise ImportError(skipped.msg) from None
        return *models.jitted(apply, params), (x,)
