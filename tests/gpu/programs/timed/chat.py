"""Answers six long prompts with a small language model, one token at a time and with no graphs."""

import itertools
import json
import statistics
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM


class TokenClock:
    """`generate` hands a streamer the prompt, and then each new token."""

    def __init__(self):
        self.times = []

    def put(self, _):
        self.times.append(time.perf_counter())

    def end(self):
        pass


config = LlamaConfig(
    hidden_size=2048, intermediate_size=8192, num_hidden_layers=8, max_position_embeddings=16384
)
torch.backends.cuda.enable_cudnn_sdp(False)
with torch.device("cuda"):
    model = LlamaForCausalLM(config).bfloat16().eval()
prefills, decodes = [], []
for _ in range(6):
    clock = TokenClock()
    prompt = torch.randint(3, config.vocab_size, (1, 12000), device="cuda")
    model.generate(prompt, min_new_tokens=24, max_new_tokens=24, do_sample=False, streamer=clock)
    first, *rest = (end - start for start, end in itertools.pairwise(clock.times))
    prefills.append(first)
    decodes += rest
print(
    json.dumps(
        {
            "steps": len(prefills) + len(decodes),
            "step": statistics.median(decodes),
            "prefill": statistics.median(prefills),
        }
    )
)
