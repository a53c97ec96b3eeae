"""One answer to each exercise of notebook 2.10, and at the end the mistakes that the checker must catch."""

import math


def step_seconds(kernels, launch, reads):
    host = 0
    device = 0
    for number, seconds in enumerate(kernels):
        host += launch
        device = max(device, host) + seconds
        if number in reads:
            host = device
    return device


def enough_tokens(width, ratio):
    # 2 * tokens * width**2 >= ratio * 2 * (width**2 + 2 * tokens * width), divided by 2 * width
    gain = width - 2 * ratio
    if gain <= 0:
        return None
    return math.ceil(ratio * width / gain)


def exposed_seconds(computing, sending):
    device = 0
    link = 0
    for compute, send in zip(computing, sending):
        device += compute
        link = max(link, device) + send
    return link - device


# exercise: [(a typical wrong answer, words that the checker must say)]
MISTAKES = {
    "step_seconds": [
        (
            lambda kernels, launch, _: len(kernels) * launch + sum(kernels),
            "launches while the device computes",
        ),
        (lambda kernels, launch, _: step_seconds(kernels, launch, []), "the host has lost its lead"),
        (lambda kernels, launch, _: max(len(kernels) * launch, sum(kernels)), "when its launch is over"),
    ],
    "enough_tokens": [
        (lambda width, ratio: ratio, "the rows that are read and written"),
        (lambda width, ratio: ratio * width // (width - 2 * ratio), "round up"),
        (lambda width, ratio: 2 * enough_tokens(width, ratio), "fewer tokens are enough"),
        (lambda width, ratio: math.ceil(ratio * width / (width - 2 * ratio)), "no number is enough"),
        (lambda width, ratio: ratio * width / (width - 2 * ratio), "a whole number"),
    ],
    "exposed_seconds": [
        (lambda computing, sending: sum(sending), "the link works while the device computes"),
        (lambda computing, sending: sending[-1], "the one before it is through"),
        (lambda computing, sending: exposed_seconds(computing, sending) + sum(computing), "the whole step"),
    ],
}
