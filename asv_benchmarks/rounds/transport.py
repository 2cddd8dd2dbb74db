"""Transport: traffic flow, travel demand, routing and vehicles."""

from ..workloads import Workload, f32, normal


def cell_transmission(xp, density, capacity):
    for _ in range(4):
        sending, receiving = xp.minimum(density, 0.3) * capacity, xp.minimum(0.43 * (1 - density), 0.3) * capacity
        flow = xp.minimum(sending, xp.roll(receiving, -1, 1))
        density = density + 0.5 * (xp.roll(flow, 1, 1) - flow)
    return density


def car_following_fit(xp, driver, gaps, speeds, leader_speeds, observed):
    wanted = driver[0] + speeds * driver[1] + speeds * (speeds - leader_speeds) / (2 * xp.sqrt(driver[2] * driver[3]))
    acceleration = driver[2] * (1 - (speeds / (30 * driver[4])) ** 4 - (wanted / gaps) ** 2)
    return xp.mean((acceleration - observed) ** 2)


def trip_distribution(xp, costs, origins, destinations):
    trips = xp.exp(-0.1 * costs) / xp.sqrt(costs)
    for _ in range(3):
        trips = trips * (origins / xp.sum(trips, axis=1))[:, None]
        trips = trips * (destinations / xp.sum(trips, axis=0))
    return trips, xp.sum(trips * costs) / xp.sum(trips)


def route_choice(xp, flows, free_times, capacities, routes, demand):
    times = free_times * (1 + 0.15 * (flows / capacities) ** 4)
    costs = xp.sum(times[routes], axis=2)
    weights = xp.exp(-0.2 * (costs - xp.min(costs, axis=1, keepdims=True)))
    return demand[:, None] * weights / xp.sum(weights, axis=1, keepdims=True)


def shortest_transfers(xp, to_hubs, from_hubs, direct):
    return xp.minimum(xp.min(to_hubs[:, :, None] + 5 + from_hubs, axis=1), 60.0) - direct


def tour_lengths(xp, tours, stops):
    legs = stops[xp.roll(tours, -1, 1)] - stops[tours]
    return xp.sum(xp.sqrt(xp.sum(legs**2, axis=2)), axis=1)


def fuel_use(xp, speeds, grades, masses):
    speed, acceleration = (speeds[:, 1:] + speeds[:, :-1]) / 2, speeds[:, 1:] - speeds[:, :-1]
    slope = xp.arctan(grades)
    force = masses[:, None] * (1.05 * acceleration + 9.81 * (xp.sin(slope) + 0.01 * xp.cos(slope))) + 0.4 * speed**2
    power = force * speed
    return xp.sum(xp.where(power > 0, 0.2 + 7e-5 * power + 1e-10 * power**2, 0.2), axis=1) / xp.sum(speed, axis=1)


def signal_delay(xp, greens, arrivals, saturation):
    cycle = xp.sum(greens, axis=1, keepdims=True) + 16
    share = greens / cycle
    load = arrivals / (saturation * share)
    uniform = 0.5 * cycle * (1 - share) ** 2 / (1 - xp.minimum(load, 1.0) * share)
    overflow = 225 * (load - 1 + xp.sqrt((load - 1) ** 2 + 16 * load / (saturation * share)))
    return xp.sum(arrivals * (uniform + overflow)) / xp.sum(arrivals)


def near_misses(xp, places, velocities):
    apart, closing = places[:, :, None] - places[:, None], velocities[:, :, None] - velocities[:, None]
    when = xp.clip(-xp.sum(apart * closing, axis=3) / (xp.sum(closing**2, axis=3) + 1e-6), 0.0, 5.0)
    nearest = xp.sum((apart + when[..., None] * closing) ** 2, axis=3)
    return xp.sum(xp.exp(-nearest / 4 - when), axis=2) - 1


def travel_time_indices(xp, speeds, lengths):
    times = xp.sum(lengths / xp.maximum(speeds, 5.0), axis=2)
    usual = xp.mean(times, axis=0)
    return usual / xp.min(times), (xp.max(times, axis=0) - usual) / usual, xp.mean(speeds, axis=(0, 1))


WORKLOADS = {
    "cell_transmission": Workload(cell_transmission, lambda r: (r.random((2000, 400)), 0.5 + r.random(400) / 2)),
    "car_following_fit": Workload(
        car_following_fit,
        lambda r: (1 + r.random(5), 10 + 50 * r.random(600_000), *25 * r.random((2, 600_000)), normal(r, 600_000)),
        wrt=(0,),
    ),
    "trip_distribution": Workload(
        trip_distribution, lambda r: (1 + 60 * r.random((1100, 1100)), *100 + 900 * r.random((2, 1100)))
    ),
    "route_choice": Workload(
        route_choice, lambda r: (*1 + r.random((3, 20_000)), r.integers(0, 20_000, (15_000, 5, 24)), r.random(15_000))
    ),
    "shortest_transfers": Workload(
        shortest_transfers,
        lambda r: (60 * r.random((700, 30), f32), 60 * r.random((30, 700), f32), 60 * r.random((700, 700), f32)),
    ),
    "tour_lengths": Workload(tour_lengths, lambda r: (r.random((5000, 120)).argsort(axis=1), r.random((120, 2)))),
    "fuel_use": Workload(
        fuel_use,
        lambda r: (15 + normal(r, (600, 1801)), normal(r, (600, 1800), scale=0.03), 1000 + 1500 * r.random(600)),
    ),
    "signal_delay": Workload(
        signal_delay,
        lambda r: (
            15 + 25 * r.random((100_000, 4)),
            100 + 300 * r.random((100_000, 4)),
            1700 + 200 * r.random((100_000, 4)),
        ),
        wrt=(0,),
    ),
    "near_misses": Workload(near_misses, lambda r: (normal(r, (400, 50, 2), f32, 10), normal(r, (400, 50, 2), f32, 3))),
    "travel_time_indices": Workload(
        travel_time_indices, lambda r: (110 * r.random((250, 288, 35), f32), 0.3 + r.random(35, f32))
    ),
}
