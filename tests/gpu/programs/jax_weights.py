"""JAX with 2 GiB of random weights, every word of which counts in every round. For a benchmark."""

import jax
from jax import numpy as jnp
from stepper import drive

LAYERS, SIDE = 8, 8192


@jax.jit
def new_layer(number):
    return jax.random.normal(jax.random.key(number), (SIDE, SIDE))


@jax.jit
def apply(layer, x):
    sums = layer.view(jnp.uint32).sum(0)  # exact, in any order
    return jnp.sin(3 * x + (sums % 65521) / 65521)


def states():
    layers = [new_layer(number) for number in range(LAYERS)]
    x = jnp.zeros(SIDE)
    while True:
        for layer in layers:
            x = apply(layer, x)
        yield x


drive(jnp, states())
