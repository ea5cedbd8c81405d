"""The estimate's replay, on traces whose timelines can be worked out by hand."""

import pytest

from estimator import rule
from estimator.rule import Price
from estimator.timeline import replay
from estimator.trace import TracedCall
from null_gpu.journal import Call, Entry

MAIN, NCCL = 0, 1
A_SECOND_OF_GATHERING = round(360e9 * 64 / 63)


def kernel(seconds, host_seconds=0):
    return TracedCall(Entry(Call.KERNEL, stream=MAIN), host_seconds, Price("work", seconds))


def call(kind, **fields):
    return TracedCall(Entry(kind, **fields), 0, None)


def hand_over(source, target, event):
    return [
        call(Call.RECORD_EVENT, stream=source, handle=event),
        call(Call.WAIT_EVENT, stream=target, handle=event),
    ]


GATHER = [*hand_over(MAIN, NCCL, 1), call(Call.ALL_GATHER, stream=NCCL, size=A_SECOND_OF_GATHERING, ranks=64)]

# A second's worth in from two peers, beside less that goes out, and a rank's own share.
EXCHANGE = [
    call(way, stream=NCCL, group=1, ranks=64, peer=peer, size=round(size))
    for peer, received in ((0, 180e9), (8, 15e9), (16, 30e9))
    for way, size in ((Call.SEND, 10e9), (Call.RECEIVE, received))
]


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ([kernel(3), kernel(1, host_seconds=2)], {"work": 4}),
        ([kernel(1), kernel(1, host_seconds=3)], {"work": 2, "waiting_for_host": 2}),
        ([kernel(3), call(Call.SYNC_STREAM), kernel(1, host_seconds=2)], {"work": 4, "waiting_for_host": 2}),
        ([*GATHER, *hand_over(NCCL, MAIN, 2), kernel(2)], {"work": 2, "waiting_for_collectives": 1}),
        ([*GATHER, kernel(2), *hand_over(NCCL, MAIN, 2)], {"work": 2, "slowed_by_collectives": 0.25}),
        ([kernel(2), *GATHER], {"work": 2, "waiting_for_collectives": 1}),
        (EXCHANGE, {"waiting_for_collectives": 1}),
        (
            [kernel(5), *[kernel(0)] * rule.LAUNCH_QUEUE, kernel(1, host_seconds=2)],
            {"work": 6, "waiting_for_host": 2},
        ),
    ],
    ids=[
        "host ahead",
        "host behind",
        "a wait",
        "exposed",
        "overlapped",
        "after its input",
        "all-to-all",
        "full queue",
    ],
)
def test_streams_and_the_host_overlap_as_on_a_gpu(calls, expected):
    seconds = replay([*calls, call(Call.SYNC_DEVICE)])
    assert {kind: each for kind, each in seconds.items() if each > 0.01} == pytest.approx(expected, abs=0.01)


def test_no_product_is_priced_above_its_published_peak_and_a_thin_one_waits_for_memory():
    for shape in [(8192, 8192, 8192), (4096, 5280, 35840), (132 * 128, 10**5, 256)]:
        flop = 2 * shape[0] * shape[1] * shape[2]
        assert 0.85 * 1297e12 < flop / rule.product(shape, 1, 0).seconds < 1297e12
    assert rule.product((1, 5280, 35840), 2, 2 * 5280 * 35840).seconds > 2 * 5280 * 35840 / 3.35e12
