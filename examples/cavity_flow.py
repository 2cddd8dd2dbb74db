"""Flow in a box whose lid slides, by streamfunction and vorticity. It is plain NumPy, written with slice assignment."""

import time

import numpy as np

import fusedflow as ff

INSIDE = np.s_[1:-1, 1:-1]


def neighbours(field):
    return field[2:, 1:-1] + field[:-2, 1:-1] + field[1:-1, 2:] + field[1:-1, :-2]


def slopes(field, spacing):
    """Along x, and along y."""
    return (field[1:-1, 2:] - field[1:-1, :-2]) / (2 * spacing), (field[2:, 1:-1] - field[:-2, 1:-1]) / (2 * spacing)


def advance(stream, vorticity, viscosity, dt):
    spacing = 1 / (len(stream) - 1)
    for _ in range(10):
        stream[INSIDE] = 0.25 * (neighbours(stream) + spacing * spacing * vorticity[INSIDE])

    # The fluid sticks to the walls.
    wall = -2 / spacing**2
    vorticity[:, 0], vorticity[:, -1] = wall * stream[:, 1], wall * stream[:, -2]
    vorticity[0], vorticity[-1] = wall * stream[1], wall * stream[-2] - 2 / spacing

    (stream_x, stream_y), (vorticity_x, vorticity_y) = slopes(stream, spacing), slopes(vorticity, spacing)
    diffusion = viscosity * (neighbours(vorticity) - 4 * vorticity[INSIDE]) / spacing**2
    vorticity[INSIDE] += dt * (diffusion - stream_y * vorticity_x + stream_x * vorticity_y)


def simulate(step, size=129, steps=500):
    stream, vorticity = np.zeros((size, size)), np.zeros((size, size))
    step(stream, vorticity, 0.01, 0.001)
    start = time.perf_counter()
    for _ in range(steps):
        step(stream, vorticity, 0.01, 0.001)
    return stream, time.perf_counter() - start


if __name__ == "__main__":
    (ours, our_time), (theirs, their_time) = simulate(ff.function(advance)), simulate(advance)
    np.testing.assert_array_equal(ours, theirs)
    print(f"The vortex has strength {-ours.min():.4f}, bit for bit as in NumPy.")
    print(f"fusedflow took {our_time:.2f} s, and NumPy {their_time:.2f} s.")
