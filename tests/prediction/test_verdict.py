from types import SimpleNamespace

import pytest

from simdist.prediction.bottleneck import CAUSE_NAMES
from simdist.prediction.verdict import verdict


def run(gpus, fits=True, link_busy_s=0.0, compute=1.0, **losses):
    """Each GPU works through 100 samples a step, in one second unless something is lost."""
    breakdown = dict.fromkeys(CAUSE_NAMES, 0.0) | {"compute": compute} | losses
    step_s = sum(breakdown.values())
    return SimpleNamespace(
        gpus=gpus,
        is_too_large=not fits,
        step_s=step_s,
        samples_per_s=100 * gpus / step_s,
        breakdown_s=breakdown,
        bottleneck=max(losses, key=losses.get, default="none"),
        busiest_link=SimpleNamespace(name="the network card", utilisation=link_busy_s / step_s),
    )


CASES = {
    "ideal": (
        [run(1), run(8)],
        "Scaling still pays at 8 GPUs (8× the rate of 1), with 100% scaling efficiency.",
    ),
    "nearly ideal": (
        [run(2), run(8, gradient_sync=0.25)],
        "Scaling still pays at 8 GPUs (3.2× the rate of 2), with 80% scaling efficiency; "
        "the main loss is gradient sync.",
    ),
    "a plateau": (
        [run(1), run(8), run(16, gradient_sync=0.6, link_busy_s=1)],
        "Scaling stops paying after 8 GPUs (8× the rate of 1): 16 are only 25% faster, limited by "
        "gradient sync over the network card.",
    ),
    "slower than one GPU": (
        [run(1), run(2, gradient_sync=7), run(4, gradient_sync=7)],
        "Scaling stops paying after 1 GPU: 2 are 4× slower, limited by gradient sync; even 4 are "
        "slower than 1.",
    ),
    "a dip that is made up only at a price": (
        [run(1), run(8), run(16, gradient_sync=3), run(64, gradient_sync=3)],
        "Scaling pays poorly after 8 GPUs (8× the rate of 1): 16 are 2× slower, limited by gradient "
        "sync; 64 reach 16×.",
    ),
    "a dip that is made up": (
        [run(1), run(8), run(9, gradient_sync=0.25), run(64, gradient_sync=0.25)],
        "Scaling still pays at 64 GPUs (51.2× the rate of 1), with 80% scaling efficiency; "
        "the main loss is gradient sync.",
    ),
    "the limit is the larger job's bottleneck": (
        [run(4, bubble=3), run(8, bubble=3, input=2)],
        "Scaling stops paying after 4 GPUs: 8 are only 33% faster, limited by the pipeline bubble.",
    ),
    "compute itself": (
        [run(1), run(2, compute=2)],
        "Scaling stops paying after 1 GPU: 2 are no faster, limited by the smaller share of the work "
        "that each GPU has.",
    ),
    "one size": ([run(4, bubble=1)], "On 4 GPUs, 50% of the step goes to the pipeline bubble."),
    "one size, no loss": ([run(1)], "On 1 GPU, almost no time is lost."),
    "small sizes do not fit": (
        [run(1, fits=False), run(2), run(4)],
        "Out of memory on 1 GPU. Scaling still pays at 4 GPUs (2× the rate of 2), "
        "with 100% scaling efficiency.",
    ),
    "nothing fits": (
        [run(1, fits=False), run(2, fits=False)],
        "Out of memory at every size. If it did fit, scaling still pays at 2 GPUs (2× the "
        "rate of 1), with 100% scaling efficiency.",
    ),
    "nothing works": ([], "The layout works at none of these sizes."),
}


@pytest.mark.parametrize(("runs", "sentence"), CASES.values(), ids=CASES)
def test_verdict(runs, sentence):
    assert verdict(runs) == sentence
