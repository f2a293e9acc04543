"""A recurrent network under lax.scan. Its body has enough kernels for XLA to make a command buffer
of it, which is a CUDA graph that is updated whenever its buffers move."""

import jax
import numpy
from jax import numpy as jnp
from stepper import drive


@jax.jit
def unroll(hidden, layers, inputs):
    def cell(hidden, given):
        for weights in layers:
            hidden = jnp.sin(3 * (hidden + given) + jax.nn.softmax(hidden @ weights) @ weights.T)
        return hidden, hidden.mean(0)

    hidden, outputs = jax.lax.scan(cell, hidden, inputs)
    return hidden, outputs


def states():
    random = numpy.random.default_rng(0)
    hidden, *layers = jax.device_put(list(random.standard_normal((4, 128, 128), numpy.float32)))
    outputs = jax.device_put(random.standard_normal((8, 128), numpy.float32))
    while True:
        hidden, outputs = unroll(hidden, layers, outputs)
        yield hidden


drive(jnp, states())
