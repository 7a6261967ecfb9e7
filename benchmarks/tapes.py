"""What a tape adds to each launch of a long rollout of tiny kernels, in microseconds of processor time.

python benchmarks/tapes.py
KERNEL_LIB=warp python benchmarks/tapes.py
"""

import time

from dialect import wp

STEPS, SIZE, ROUNDS = 2000, 8, 7


@wp.kernel
def square(x: wp.array(dtype=float), y: wp.array(dtype=float)):
    i = wp.tid()
    y[i] = x[i] * x[i]


@wp.kernel
def next_row(states: wp.array2d(dtype=float), t: int):
    i = wp.tid()
    states[t + 1, i] = states[t, i] * states[t, i]


def rollouts():
    """For each way of keeping the states, the kernel and the arguments of every step."""
    arrays = [wp.zeros(SIZE, requires_grad=True) for _ in range(STEPS + 1)]
    rows = wp.zeros((STEPS + 1, SIZE), requires_grad=True)
    yield "An array for each step", square, [arrays[t : t + 2] for t in range(STEPS)]
    yield "Two reused arrays", square, [[arrays[t % 2], arrays[1 - t % 2]] for t in range(STEPS)]
    yield "Rows of one array", next_row, [[rows, t] for t in range(STEPS)]


def one_round(kernel, steps):
    times = [time.process_time()]
    for arguments in steps:
        wp.launch(kernel, SIZE, arguments)
    times.append(time.process_time())
    with wp.Tape() as tape:
        for arguments in steps:
            wp.launch(kernel, SIZE, arguments)
    times.append(time.process_time())
    tape.backward()
    times.append(time.process_time())
    return [(times[k + 1] - times[k]) / STEPS * 1e6 for k in range(3)]


def main():
    wp.set_device("cpu")
    rows = [(name, [one_round(*rollout) for _ in range(ROUNDS)]) for name, *rollout in rollouts()]
    print("| States | No tape | Recorded | Backward |\n|---|---|---|---|")
    for name, rounds in rows:
        print(f"| {name} | " + " | ".join(f"{min(column):.2g}" for column in zip(*rounds, strict=True)) + " |")


if __name__ == "__main__":
    main()
