"""Trains for ever."""

import itertools

import jax
import jax.numpy as jnp


def loss_of(weights, given):
    values = given
    for matrix in weights:
        values = jax.nn.gelu(values @ matrix)
    return jnp.square(values - given[:, ::-1]).mean()


@jax.jit
def step(weights, key):
    loss, slopes = jax.value_and_grad(loss_of)(weights, jax.random.normal(key, (1024, 2048)))
    return [matrix - 0.1 * slope for matrix, slope in zip(weights, slopes, strict=True)], loss


weights = [jax.random.normal(jax.random.key(at), (2048, 2048)) / 32 for at in range(8)]
for count in itertools.count(100):
    weights, loss = step(weights, jax.random.key(count))
    print(float(loss).hex(), flush=True)
