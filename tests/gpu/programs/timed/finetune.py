"""Fine-tunes an encoder with four batches for each update. The GPU is busy but for checkpoints."""

import json
import statistics
import tempfile
import time

import torch

with torch.device("cuda"):
    layer = torch.nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 6)
    batches = torch.randn(4, 32, 512, 1024)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
ends, checkpoints = [], []
for update in range(1, 31):
    for batch in batches:
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.mse_loss(model(batch), batch)
        loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    ends.append(torch.cuda.Event(enable_timing=True))
    ends[-1].record()
    if update % 10 == 0 and update < 30:
        torch.cuda.synchronize()
        start = time.perf_counter()
        with tempfile.TemporaryFile() as file:
            torch.save([model.state_dict(), optimizer.state_dict()], file)
        checkpoints.append(time.perf_counter() - start)
torch.cuda.synchronize()
steps = [ends[index].elapsed_time(ends[index + 1]) / 1000 for index in range(update - 1)]
print(
    json.dumps({"steps": update, "step": statistics.median(steps), "checkpoint": sum(checkpoints)})
)
