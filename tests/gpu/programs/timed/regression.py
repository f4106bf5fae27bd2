"""Fits a network with JAX and Flax. NumPy makes each batch, which takes longer than the step."""

import json
import statistics
import time

import jax
import numpy
import optax
from flax import linen

model = linen.Sequential([linen.Dense(2048), linen.relu, linen.Dense(2048), linen.Dense(1)])
weights = model.init(jax.random.key(0), numpy.zeros((1, 256), numpy.float32))
optimizer = optax.adam(1e-3)
state = optimizer.init(weights)
random = numpy.random.default_rng(0)


@jax.jit
def update(weights, state, inputs):
    def loss_of(weights):
        return ((model.apply(weights, inputs) - inputs.sum(1, keepdims=True)) ** 2).mean()

    changes, state = optimizer.update(jax.grad(loss_of)(weights), state)
    return optax.apply_updates(weights, changes), state


steps, batches = [], []
for _ in range(80):
    start = time.perf_counter()
    inputs = jax.device_put(random.standard_normal((8192, 256), numpy.float32)).block_until_ready()
    batches.append(time.perf_counter() - start)
    weights, state = update(weights, state, inputs)
    steps.append(time.perf_counter() - start)
jax.block_until_ready(weights)
step, batch = statistics.median(steps), statistics.mean(batches[1:])
print(json.dumps({"steps": len(steps), "step": step, "batch": batch}))
