"""The workload of a whole language model, with the decoder and the checkpoint reader of `examples`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from benchmarks.workloads import Workload


@dataclass(frozen=True)
class LanguageModel(Workload):
    """A quantized Llama: the prefill of `prompt` tokens, or the greedy decoding of `decoded` more, timed by the token.

    Attributes:
        source: A name on the Hugging Face hub, or a folder.
        gguf: llama.cpp's file of it, which is made if it is missing.
        quantization: That file's, by `llama-quantize`'s name.
        same_file: Whether jdnn reads that file too. If not, it quantizes the model itself, to 4 bits.
    """

    phase: str
    source: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    gguf: str = ""
    prompt: int = 128
    decoded: int = 32
    quantization: str = "Q4_0"
    same_file: bool = False
    op = "language_model"
    kind = "a8w4"
    flops = nbytes = 0

    @property
    def model(self):
        return self.source.rstrip("/").rpartition("/")[2]

    @property
    def name(self):
        phase = f"prefill of {self.prompt}" if self.phase == "prefill" else "decoding"
        return f"{self.model} {self.quantization} {phase}" if self.same_file else f"{self.model} {phase}"

    @property
    def weights_key(self):
        return self.source, self.quantization, self.same_file

    @property
    def family(self):
        return self.op, self.phase

    @property
    def checkpoint(self):
        """The configuration, the float32 weights and the tokenizer."""
        from examples import checkpoint  # needs the extra `examples`

        return self.shared("checkpoint", lambda: checkpoint.load(self.source))

    @property
    def tokens(self):
        from examples import checkpoint

        return checkpoint.text_tokens(self.checkpoint[2], self.prompt)

    def check(self, got, tf32=False):
        """`got` is the tokens after the prompt. Plain JAX in float32 must find them nearly as likely as its own."""
        from examples import llama

        def score():
            config, weights, _ = self.checkpoint
            states = llama.hidden_states(llama.Plain(config), weights, text)[0]
            return np.asarray(states[-len(got) :]) @ weights["table"].T

        text = np.concatenate([self.tokens, got[:-1]]).astype(np.int32)
        scores = self.shared((len(got), text.tobytes()), score)
        best, chosen = scores.max(1), scores[np.arange(len(got)), got]
        if not (shortfall := np.mean((best - chosen) / (best - scores.mean(1)))) <= 0.15:
            raise AssertionError(f"wrong result: its tokens score {shortfall:.0%} of the way from the best to the mean")
