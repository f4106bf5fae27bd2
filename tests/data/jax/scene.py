"""The program behind the profile in this folder, which JAX 0.11 took on an H200."""

import os
import sys

import jax
import jax.numpy as jnp
import numpy as np

# In a graph, kernels lose their scopes.
os.environ["XLA_FLAGS"] = "--xla_gpu_enable_command_buffer="


@jax.jit
def f(w, x):
    with jax.named_scope("layer1"):
        h = jnp.tanh(x @ w)
    with jax.named_scope("layer2"):
        return jax.nn.softmax(h @ w)


w, x = jnp.ones((512, 512)), np.ones((512, 512), np.float32)
np.asarray(f(w, x))
options = jax.profiler.ProfileOptions()
options.python_tracer_level, options.enable_hlo_proto = 0, False
with jax.profiler.trace(sys.argv[1], profiler_options=options):
    for step in range(4):
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            np.asarray(f(w, x))
