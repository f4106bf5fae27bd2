"""Trains a small transformer, and keeps the norm of every gradient for a dashboard."""

import torch

with torch.device("cuda"):
    layer = torch.nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 12).bfloat16()
    batch = torch.randn(16, 512, 1024).bfloat16()
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
history = []

for _ in range(30):
    loss = torch.nn.functional.mse_loss(model(batch), batch)
    loss.backward()
    history.append(torch.stack([weight.grad.norm() for weight in model.parameters()]))
    optimizer.step()
    optimizer.zero_grad()

print(f"The largest norm was {torch.stack(history).max().item():.3f}.")
