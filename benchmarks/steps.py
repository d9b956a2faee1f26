"""The cost of a step as n grows, for the methods that read the rows only once or twice."""

import jax
import optax

import mixot as mx
from benchmarks.timing import clock

SIZES = 10_000, 1_000_000
# Adam's steps, all of which are taken. Their difference leaves out the passes over the rows.
FEW, MANY = 200, 20_200


def report() -> None:
    kernel, truth = mx.kernels.NormalLocation(), mx.MixingMeasure([0.4, 0.6], [-1.5, 1.5])
    start, adam = mx.MixingMeasure([0.5, 0.5], [-3.0, 3.0]), optax.adam(1e-5)
    print("| Method | n | A step | The rest of the fit |\n| --- | --- | --- | --- |")
    for method in (mx.Moments(), mx.MMD()):

        @jax.jit
        def steps(x, count, method=method):
            return mx.fit(
                x, kernel, 2, init=start, method=method, optimizer=adam, max_steps=count
            ).steps

        for n in SIZES:
            x = mx.Mixture(kernel, truth).sample(jax.random.key(0), n)
            few, many = (clock(lambda c=count, x=x: steps(x, c), 3) for count in (FEW, MANY))
            step = (many.warm - few.warm) / int(many.result - few.result)
            rest = few.warm - FEW * step
            print(f"| {type(method).__name__} | {n} | {1e6 * step:.1f} µs | {1e3 * rest:.1f} ms |")
