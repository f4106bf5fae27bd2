"""Two programs as people write them, with no word of gpufetto.

    models.py {train,generate} [item] [PROFILE.json]

`item` plants a stray read in each step. With a file's name, torch.profiler records the same part
that lies between cudaProfilerStart and cudaProfilerStop.
"""

import contextlib
import sys

import torch
import transformers

transformers.logging.set_verbosity_error()
has_item = "item" in sys.argv


def llama(width, layers):
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(vocab_size=4096, num_attention_heads=8, **sizes)
    return transformers.LlamaForCausalLM(config).to("cuda", torch.bfloat16)


def train():
    # Large enough to keep the GPU busy, unless something is planted.
    model = llama(2048, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(4096, (16, 1024), device="cuda")

    def step():
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        if has_item:
            sum(parameter.grad.norm().item() for parameter in [*model.parameters()] * 4)  # planted
        optimizer.step()

    return step


def generate():
    model, prompt = llama(256, 4).eval(), torch.randint(4096, (1, 16), device="cuda")
    return lambda: model.generate(prompt, min_new_tokens=8, max_new_tokens=8)


def profiled(path):
    return torch.profiler.profile(
        with_stack=True, on_trace_ready=lambda it: it.export_chrome_trace(path)
    )


step = globals()[sys.argv[1]]()
for _ in range(3):
    step()
torch.cuda.synchronize()
with profiled(sys.argv[-1]) if sys.argv[-1].endswith(".json") else contextlib.nullcontext():
    torch.cuda.profiler.start()
    for _ in range(8):
        step()
    torch.cuda.synchronize()
    torch.cuda.profiler.stop()
