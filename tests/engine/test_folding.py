import pytest

from simdist.engine.folding import fold
from simdist.engine.simulation import simulate
from tests.support.audit import assert_same_course
from tests.support.workloads import channel, ends, send, work, workload


def senders(links, capacity, **options):
    """Actor i works for 1 s and then sends 12 bytes over `links[i]`."""
    own = channel(range(len(links)), *links)
    return workload([[work(1), send(own, 12)]], capacity, program_of=[0] * len(links), **options)


def classes(job):
    """Each class's size, by its first actor. Folding must not have changed what happens."""
    assert_same_course(simulate(job), simulate(job, exact=True))
    folded = fold(job)
    return dict(zip(folded.actors, folded.actor_counts, strict=True))


def test_one_actor_carries_the_load_of_its_whole_class():
    job = senders([{0: 1}] * 4, [6])
    assert classes(job) == {0: 4}
    assert simulate(job).end == pytest.approx(1 + 4 * 12 / 6)


def test_exact_mode_folds_nothing():
    assert fold(senders([{0: 1}] * 4, [6]), exact=True).actor_counts == [1, 1, 1, 1]


def test_alike_links_fold_without_pooling_their_loads():
    job = senders([{0: 1}, {1: 1}, {0: 1}, {1: 1}], [6, 6])
    assert classes(job) == {0: 4}
    assert simulate(job).link_busy_s == pytest.approx({0: 2 * 12 / 6})


def test_actors_differ_by_how_many_share_their_link():
    job = senders([{0: 1}, {0: 1}, {1: 1}], [6, 6])
    assert classes(job) == {0: 2, 2: 1}
    assert ends(simulate(job)) == pytest.approx([5, 3])


@pytest.mark.parametrize(
    "job",
    [
        senders([{0: 1}, {1: 1}, {2: 1}], [6, 3, 6]),
        senders([{0: 1}, {1: 2}, {2: 1}], [6, 6, 6]),
        senders([{0: 1}, {1: 1}, {2: 1}], [6, 6, 6], pace=[1, 2, 1]),
        senders([{0: 1}, {1: 1}, {2: 1}], [6, 6, 6], start_s=[0, 2, 0]),
    ],
    ids=["capacity", "weight", "pace", "start"],
)
def test_any_difference_sets_an_actor_apart(job):
    assert classes(job) == {0: 2, 1: 1}


def test_a_slow_actor_in_a_ring_of_shared_links_sorts_the_others_by_their_distance():
    ring = [{i: 1, (i + 1) % 12: 1} for i in range(12)]
    assert classes(senders(ring, [6] * 12)) == {0: 12}
    assert classes(senders(ring, [6] * 12, pace=[2] + [1] * 11)) == {0: 1, 1: 2, 2: 2, 3: 2, 4: 2, 5: 2, 6: 1}


def test_the_partner_of_a_slow_actor_differs_from_other_pairs():
    pairs = channel([0, 0, 1, 1, 2, 2], {0: 1}, {1: 1}, {2: 1})
    job = workload([[work(1), send(pairs, 6)]], [6] * 3, program_of=[0] * 6, pace=[3, 1, 1, 1, 1, 1])
    assert classes(job) == {0: 1, 1: 1, 2: 4}
    assert ends(simulate(job)) == pytest.approx([4, 4, 2])


def test_listeners_differ_by_whom_they_hear():
    out = channel([0, 1, -1, -1], {0: 1}, {1: 1}, listener_of=[-1, -1, 1, 0])
    programs = [[send(out, 6, signal="sent")], [work(1, after=["sent"])]]
    job = workload(programs, [6, 2], program_of=[0, 0, 1, 1])
    assert ends(simulate(job)) == pytest.approx([1, 3, 4, 2])
