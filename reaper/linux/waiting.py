"""Wait for descriptors. Unlike select(2), poll(2) takes those past 1023."""

import select


def readable(fds: list[int], timeout: float) -> list[int]:
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    return [fd for fd, _ in poll.poll(max(timeout, 0) * 1000)]
