"""A scenario on another number of GPUs."""

from simdist.job.cluster import fill_cluster
from simdist.job.defaults import fill
from simdist.job.notes import Notes
from simdist.scenario.errors import LayoutError, Problem, ScenarioError
from simdist.scenario.loading import keeping_baselines
from simdist.scenario.schema import USUAL_GPUS_PER_NODE, Cluster, Scenario


def with_gpus(scenario: Scenario, gpus: int) -> Scenario:
    """The scenario on `gpus` workers. A given global batch stays fixed; otherwise the accumulation does."""
    training = scenario.training
    if training.global_batch and training.accumulation:
        _check_batches_agree(scenario)
        if training.micro_batch:
            training = training.model_copy(update={"accumulation": None})
    update = {"cluster": resized(scenario.cluster, gpus), "training": training}
    return keeping_baselines(scenario, scenario.model_copy(update=update))


def resized(cluster: Cluster, gpus: int) -> Cluster:
    """Whole nodes, or a part of one."""
    whole, _ = fill_cluster(cluster, Notes())
    size = whole.gpus_per_node or 1
    if gpus < 1 or (gpus > size and gpus % size):
        raise LayoutError(Problem("cluster.gpus_per_node", f"{gpus} GPUs do not fill nodes of {size}"))
    if gpus >= size:
        return cluster.model_copy(update={"nodes": gpus // size})
    tree = {key: getattr(whole.interconnect, key) for key in ("gpus_per_switch", "gpus_per_socket")}
    if size > USUAL_GPUS_PER_NODE:  # a smaller node would be assumed to be wired otherwise
        tree["kind"] = whole.interconnect.kind
    interconnect = cluster.interconnect.model_copy(update=tree)
    return cluster.model_copy(update={"nodes": 1, "gpus_per_node": gpus, "interconnect": interconnect})


def _check_batches_agree(scenario: Scenario) -> None:
    try:
        fill(scenario, Notes())
    except LayoutError as error:
        if error.problems[0].key == "training.accumulation":
            raise ScenarioError(*error.problems) from None
