"""Thirty algorithms as a textbook would write them. `PROGRAMS` maps a name to a function and a maker of arguments."""

import math

import numpy as np

PROGRAMS = {}


def program(arguments):
    def register(function):
        PROGRAMS[function.__name__] = (function, lambda: arguments(np.random.default_rng(0)))
        return function

    return register


def dominant(r, n):
    """A symmetric matrix with a heavy diagonal, so that no factorisation needs pivots."""
    a = r.random((n, n))
    return a + a.T + n * np.eye(n)


# Dense factorisations


@program(lambda r: (dominant(r, 250),))
def cholesky(a):
    n = len(a)
    lower = np.zeros((n, n))
    for j in range(n):
        lower[j, j] = math.sqrt(a[j, j] - np.dot(lower[j, :j], lower[j, :j]))
        for i in range(j + 1, n):
            lower[i, j] = (a[i, j] - np.dot(lower[i, :j], lower[j, :j])) / lower[j, j]
    return lower


@program(lambda r: (dominant(r, 160),))
def doolittle(a):
    n = len(a)
    for k in range(n):
        for i in range(k + 1, n):
            a[i, k] /= a[k, k]
            for j in range(k + 1, n):
                a[i, j] -= a[i, k] * a[k, j]
    return a


@program(lambda r: (r.standard_normal((300, 200)),))
def gram_schmidt(a):
    q, upper = np.zeros_like(a), np.zeros((a.shape[1], a.shape[1]))
    for k in range(a.shape[1]):
        upper[k, k] = np.sqrt(np.sum(a[:, k] ** 2))
        q[:, k] = a[:, k] / upper[k, k]
        for j in range(k + 1, a.shape[1]):
            upper[k, j] = np.sum(q[:, k] * a[:, j])
            a[:, j] -= q[:, k] * upper[k, j]
    return upper


@program(lambda r: (np.tril(dominant(r, 1500)), r.random(1500)))
def forward_substitution(lower, b):
    x = np.zeros(len(b))
    for i in range(len(b)):
        total = b[i]
        for j in range(i):
            total -= lower[i, j] * x[j]
        x[i] = total / lower[i, i]
    return x


@program(lambda r: (r.random((120, 130)), r.random((130, 140))))
def matrix_product(a, b):
    c = np.zeros((a.shape[0], b.shape[1]))
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            for k in range(a.shape[1]):
                c[i, j] += a[i, k] * b[k, j]
    return c


# Stencils


@program(lambda r: (r.random((200, 200)), 20))
def gauss_seidel(u, sweeps):
    for _ in range(sweeps):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
    return u


@program(lambda r: (r.random((200, 200)), 25))
def jacobi(u, sweeps):
    new = u.copy()
    for _ in range(sweeps):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                new[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
        u, new = new, u
    return u


@program(lambda r: (np.sin(np.linspace(0, 6, 2000)), 0.3, 3000))
def wave(u, courant, steps):
    before = u.copy()
    for _ in range(steps):
        after = np.zeros_like(u)
        after[1:-1] = 2 * u[1:-1] - before[1:-1] + courant * (u[2:] - 2 * u[1:-1] + u[:-2])
        before, u = u, after
    return u


@program(lambda r: (r.integers(0, 2, (100, 100)), 20))
def life(board, steps):
    rows, columns = board.shape
    for _ in range(steps):
        following = np.zeros_like(board)
        for i in range(rows):
            for j in range(columns):
                around = -board[i, j]
                for di in (-1, 0, 1):
                    for dj in (-1, 0, 1):
                        around += board[(i + di) % rows, (j + dj) % columns]
                if around == 3 or (around == 2 and board[i, j] == 1):
                    following[i, j] = 1
        board = following
    return board


# Dynamic programming


@program(lambda r: (r.integers(0, 4, 700), r.integers(0, 4, 800)))
def edit_distance(a, b):
    above, row = np.arange(len(b) + 1), np.zeros(len(b) + 1, np.int64)
    for i in range(1, len(a) + 1):
        row[0] = i
        for j in range(1, len(b) + 1):
            change = 0 if a[i - 1] == b[j - 1] else 1
            row[j] = min(above[j] + 1, row[j - 1] + 1, above[j - 1] + change)
        above, row = row, above
    return above[-1]


@program(lambda r: (r.integers(1, 60, 200), r.random(200), 3000))
def knapsack(weights, values, capacity):
    best = np.zeros((len(weights) + 1, capacity + 1))
    for item in range(len(weights)):
        for room in range(capacity + 1):
            best[item + 1, room] = best[item, room]
            if weights[item] <= room:
                best[item + 1, room] = max(best[item, room], best[item, room - weights[item]] + values[item])
    return best[-1, -1]


@program(lambda r: (r.random((100, 100)),))
def floyd_warshall(distance):
    n = len(distance)
    for k in range(n):
        for i in range(n):
            for j in range(n):
                if distance[i, k] + distance[k, j] < distance[i, j]:
                    distance[i, j] = distance[i, k] + distance[k, j]
    return distance


@program(lambda r: (np.log(r.random((24, 24))), np.log(r.random((24, 8))), r.integers(0, 8, 1000)))
def viterbi(move, emit, seen):
    score, back = np.zeros((len(seen), len(move))), np.zeros((len(seen), len(move)), np.int64)
    for t in range(1, len(seen)):
        for state in range(len(move)):
            best, source = -np.inf, 0
            for before in range(len(move)):
                candidate = score[t - 1, before] + move[before, state]
                if candidate > best:
                    best, source = candidate, before
            score[t, state], back[t, state] = best + emit[state, seen[t]], source
    path = np.zeros(len(seen), np.int64)
    path[-1] = np.argmax(score[-1])
    for t in range(len(seen) - 1, 0, -1):
        path[t - 1] = back[t, path[t]]
    return path


@program(lambda r: (r.random(1200),))
def longest_increase(x):
    length = np.ones(len(x), np.int64)
    for i in range(len(x)):
        for j in range(i):
            if x[j] < x[i]:
                length[i] = max(length[i], length[j] + 1)
    return length.max()


# Sparse rows and graphs


def sparse(r, n=30_000):
    starts = np.concatenate([[0], np.cumsum(r.integers(1, 30, n))])
    return starts, r.integers(0, n, starts[-1]), r.random(starts[-1])


@program(lambda r: (*sparse(r), r.random(30_000)))
def sparse_product(starts, columns, values, x):
    y = np.zeros(len(starts) - 1)
    for row in range(len(y)):
        for k in range(starts[row], starts[row + 1]):
            y[row] += values[k] * x[columns[k]]
    return y


@program(lambda r: (*sparse(r, 10_000)[:2], 5))
def page_rank(starts, targets, rounds):
    n = len(starts) - 1
    rank = np.full(n, 1 / n)
    for _ in range(rounds):
        received = np.zeros(n)
        for page in range(n):
            share = rank[page] / (starts[page + 1] - starts[page])
            for k in range(starts[page], starts[page + 1]):
                received[targets[k]] += share
        rank = 0.15 / n + 0.85 * received
    return rank


@program(lambda r: sparse(r)[:2])
def breadth_first(starts, neighbours):
    depth, queue = np.full(len(starts) - 1, -1), np.zeros(len(starts) - 1, np.int64)
    depth[0], head, tail = 0, 0, 1
    while head < tail:
        node = queue[head]
        head += 1
        for other in neighbours[starts[node] : starts[node + 1]]:
            if depth[other] < 0:
                depth[other], queue[tail] = depth[node] + 1, other
                tail += 1
    return depth


@program(lambda r: (r.integers(0, 100_000, (150_000, 2)), 100_000))
def union_find(edges, n):
    parent, groups = np.arange(n), n
    for e in range(len(edges)):
        a, b = edges[e, 0], edges[e, 1]
        while parent[a] != a:
            parent[a] = parent[parent[a]]
            a = parent[a]
        while parent[b] != b:
            parent[b] = parent[parent[b]]
            b = parent[b]
        if a != b:
            parent[a] = b
            groups -= 1
    return groups


# Integers and bits


@program(lambda r: (r.integers(0, 256, 60_000).astype(np.uint8),))
def crc32(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= int(byte)
        for _ in range(8):
            crc = (crc >> 1) ^ (0xEDB88320 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


@program(lambda r: (30_000,))
def collatz(limit):
    longest, start = 0, 1
    for first in range(1, limit):
        number, steps = first, 0
        while number != 1:
            number = number // 2 if number % 2 == 0 else 3 * number + 1
            steps += 1
        if steps > longest:
            longest, start = steps, first
    return start


@program(lambda r: (2_000_000,))
def sieve(limit):
    is_prime = np.ones(limit, np.bool_)
    is_prime[:2] = False
    for p in range(2, int(math.sqrt(limit)) + 1):
        if is_prime[p]:
            for multiple in range(p * p, limit, p):
                is_prime[multiple] = False
    return is_prime.sum()


@program(lambda r: (r.integers(0, 2**40, 50_000), r.integers(1, 2**40, 50_000)))
def euclid(first, second):
    divisors = np.zeros_like(first)
    for i in range(len(first)):
        a, b = first[i], second[i]
        while b != 0:
            a, b = b, a % b
        divisors[i] = a
    return divisors


@program(lambda r: (r.random(2000),))
def insertion_sort(x):
    for i in range(1, len(x)):
        key, j = x[i], i - 1
        while j >= 0 and x[j] > key:
            x[j + 1] = x[j]
            j -= 1
        x[j + 1] = key
    return x


# Particles


@program(lambda r: (r.standard_normal((200, 3)), np.zeros((200, 3)), r.random(200), 0.01, 5))
def n_body(position, velocity, mass, dt, steps):
    for _ in range(steps):
        for i in range(len(mass)):
            pull = np.zeros(3)
            for j in range(len(mass)):
                gap = position[j] - position[i]
                pull += mass[j] * gap / (np.sum(gap * gap) + 0.01) ** 1.5
            velocity[i] += dt * pull
        position += dt * velocity
    return position


@program(lambda r: (10 * r.random((700, 3)), 10.0, 50))
def pair_distances(position, side, bins):
    counts = np.zeros(bins, np.int64)
    for i in range(len(position)):
        for j in range(i + 1, len(position)):
            squared = 0.0
            for axis in range(3):
                gap = position[i, axis] - position[j, axis]
                squared += (gap - side * round(gap / side)) ** 2
            place = int(math.sqrt(squared) / side * 2 * bins)
            if place < bins:
                counts[place] += 1
    return counts


@program(lambda r: (r.random(200_000) * 6, r.random(200_000) * 0.9))
def kepler(mean_anomaly, eccentricity):
    anomaly = np.empty(len(mean_anomaly))
    for i in range(len(anomaly)):
        guess = math.pi
        for _ in range(50):
            step = (guess - eccentricity[i] * math.sin(guess) - mean_anomaly[i]) / (
                1 - eccentricity[i] * math.cos(guess)
            )
            guess -= step
            if abs(step) < 1e-12:
                break
        anomaly[i] = guess
    return anomaly


# Images


@program(lambda r: (r.random((200, 250)), r.random((5, 5))))
def convolve(image, kernel):
    rows, columns = image.shape[0] - len(kernel) + 1, image.shape[1] - len(kernel) + 1
    result = np.zeros((rows, columns))
    for i in range(rows):
        for j in range(columns):
            for di in range(len(kernel)):
                for dj in range(len(kernel)):
                    result[i, j] += image[i + di, j + dj] * kernel[di, dj]
    return result


@program(lambda r: (r.random((120, 120)), 3, 0.2))
def bilateral(image, radius, spread):
    rows, columns = image.shape
    result = np.zeros_like(image)
    for i in range(radius, rows - radius):
        for j in range(radius, columns - radius):
            total, weights = 0.0, 0.0
            for di in range(-radius, radius + 1):
                for dj in range(-radius, radius + 1):
                    other = image[i + di, j + dj]
                    weight = math.exp(-(di * di + dj * dj) / 8 - ((other - image[i, j]) / spread) ** 2)
                    total += weight * other
                    weights += weight
            result[i, j] = total / weights
    return result


@program(lambda r: (255 * r.random((500, 600)),))
def dither(image):
    rows, columns = image.shape
    for i in range(rows - 1):
        for j in range(1, columns - 1):
            old = image[i, j]
            image[i, j] = 255.0 if old > 127 else 0.0
            error = old - image[i, j]
            image[i, j + 1] += error * 7 / 16
            image[i + 1, j - 1] += error * 3 / 16
            image[i + 1, j] += error * 5 / 16
            image[i + 1, j + 1] += error / 16
    return image


@program(lambda r: (200, 300, 100))
def mandelbrot(rows, columns, most):
    escape = np.zeros((rows, columns), np.int64)
    for i in range(rows):
        for j in range(columns):
            c, z = complex(-2 + 3 * j / columns, -1 + 2 * i / rows), 0j
            for step in range(most):
                z = z * z + c
                if z.real * z.real + z.imag * z.imag > 4:
                    escape[i, j] = step
                    break
    return escape
