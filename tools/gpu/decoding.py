"""An LLM's decode loops as servers run them: a graph replay for each token, which is then read.

The model has the shape of Llama 3.2 1B with a smaller vocabulary, and random weights.
"""

import functools
import time
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

LAYERS, WIDTH, HIDDEN, VOCABULARY = 16, 2048, 8192, 32_000
HEADS, KV_HEADS, HEAD = 32, 8, 64
BATCH, CONTEXT = 8, 512


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    front, back = heads.chunk(2, dim=-1)
    return heads * angles[0] + torch.cat((-back, front), dim=-1) * angles[1]


class Layer:
    def __init__(self) -> None:
        self.norms = [nn.RMSNorm(WIDTH) for _ in range(2)]
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.gate_up = nn.Linear(WIDTH, 2 * HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)
        self.cache = torch.zeros(2, BATCH, KV_HEADS, CONTEXT, HEAD)

    def __call__(self, x: Tensor, position: Tensor, angles: Tensor) -> Tensor:
        heads = self.qkv(self.norms[0](x)).view(BATCH, -1, 1, HEAD)
        query, key, value = heads.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        keys, values = self.cache
        keys.index_copy_(2, position, rotate(key, angles))
        values.index_copy_(2, position, value)
        attended = functional.scaled_dot_product_attention(
            rotate(query, angles), keys, values, enable_gqa=True
        )
        x = x + self.out(attended.reshape(BATCH, WIDTH))
        gate, up = self.gate_up(self.norms[1](x)).chunk(2, dim=-1)
        return x + self.down(functional.silu(gate) * up)


class Decoder:
    """Holds the graph of one token, and every tensor that the graph reads or writes."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        torch.set_default_device("cuda")
        torch.set_default_dtype(torch.bfloat16)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = [Layer() for _ in range(LAYERS)]
        self.angles = torch.randn(2, CONTEXT, HEAD)
        self.tokens, self.position = torch.arange(BATCH), torch.tensor([0])
        self.decode()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.decode()

    def decode(self) -> None:
        x, here = self.embedding(self.tokens), self.angles[:, self.position]
        for layer in self.layers:
            x = layer(x, self.position, here)
        self.tokens.copy_(functional.linear(x, self.embedding.weight).argmax(dim=-1))
        self.position.copy_((self.position + 1) % CONTEXT)


@functools.cache
def shared_decoder() -> Decoder:
    return Decoder()


def make_step() -> Callable[[], float]:
    """Returns a function that decodes a token, waits for it, and gives its nanoseconds."""
    decoder = shared_decoder()

    def step() -> float:
        start = time.perf_counter_ns()
        decoder.graph.replay()
        decoder.tokens.tolist()
        return time.perf_counter_ns() - start

    return step


def make_step_ahead() -> Callable[[], float]:
    """Returns a step that launches a token before it reads the previous one, as vLLM's does."""
    decoder = shared_decoder()
    copies = deque(
        (torch.empty_like(decoder.tokens, device="cpu", pin_memory=True), torch.cuda.Event())
        for _ in range(2)
    )

    def step() -> float:
        start = time.perf_counter_ns()
        (tokens, copied), (previous_tokens, previous_copied) = copies
        decoder.graph.replay()
        tokens.copy_(decoder.tokens, non_blocking=True)
        copied.record()
        previous_copied.synchronize()
        previous_tokens.tolist()
        copies.rotate()
        return time.perf_counter_ns() - start

    return step
