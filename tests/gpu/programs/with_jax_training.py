"""Training in JAX: a jitted step with dropout, Optax's Adam and donated buffers."""

from functools import partial

import jax
import numpy
import optax
from jax import numpy as jnp
from stepper import drive

optimizer = optax.adam(1e-3)


def loss(weights, inputs, key):
    hidden = jax.nn.gelu(inputs @ weights[0])
    hidden *= jax.random.bernoulli(key, 0.9, hidden.shape) / 0.9
    return jnp.mean((hidden @ weights[1] - inputs) ** 2)


@partial(jax.jit, donate_argnums=(0, 1))
def step(weights, moments, key, inputs):
    key, dropout = jax.random.split(key)
    updates, moments = optimizer.update(jax.grad(loss)(weights, inputs, dropout), moments)
    return optax.apply_updates(weights, updates), moments, key


def states():
    random = numpy.random.default_rng(0)
    weights = jax.device_put(list(random.standard_normal((2, 128, 128), numpy.float32) / 11))
    moments, key = jax.jit(optimizer.init)(weights), jax.random.key(0)
    while True:
        inputs = random.standard_normal((64, 128), numpy.float32)
        weights, moments, key = step(weights, moments, key, inputs)
        yield weights[0]


drive(jnp, states())
