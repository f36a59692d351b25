"""Resolves the `run` and `price` blocks, which change what a whole run takes and leave the step alone."""

from simdist.formatting import Aside, format_count, format_number, format_rate, format_span
from simdist.hardware.gpus import Gpu
from simdist.hardware.presets import find_preset
from simdist.job.lengths import Lengths
from simdist.job.notes import Notes
from simdist.job.sync import server_nodes
from simdist.scenario.schema import Cluster, Price, Run, Scenario
from simdist.units import DAY_S, YEAR_S

# Meta's Llama 3 report counts 419 unplanned stops in 54 days on 16,384 H100s.
_USUAL_FAILURES_PER_GPU_YEAR = 419 / (16_384 * 54 * DAY_S / YEAR_S)
# The rest are judgements, and are listed as assumed wherever they are used.
_USUAL_NODE_STORAGE_BYTES_PER_S = 1e9
_USUAL_RESTART_S = 600.0
_USUAL_LIFETIME_S = 4 * YEAR_S
_USUAL_POWER_OVER_GPUS = 1.8  # for the host, the network and cooling

_LENGTHS = ("tokens", "samples", "steps", "epochs")


def fill_run_and_price(
    scenario: Scenario, gpu: Gpu, counts_tokens: bool, lengths: Lengths | None, notes: Notes
) -> Scenario:
    """`scenario`, whose other blocks are filled, with these two filled too. Raises `ScenarioError`."""
    if scenario.run == Run():
        if scenario.price != Price():
            notes.warn("price has no effect without a run, such as `run: {tokens: 2T}`.")
        return scenario
    if lengths and scenario.run.epochs:
        epoch = f"{lengths.samples:,} of {format_count(lengths.samples * lengths.mean)} tokens in all"
        run = notes.assume(
            "run", scenario.run, "dataset_samples", lengths.samples, f"{epoch}, as in training.lengths"
        )
        scenario = scenario.model_copy(update={"run": run})
    elif scenario.training.packing and (scenario.run.epochs or scenario.run.samples) and not lengths:
        notes.warn("Without training.lengths, each of the run's samples is taken to fill a packed row alone.")
    _check_length(scenario.run, counts_tokens, notes)
    update = {"run": _fill_run(scenario, notes), "price": _fill_price(scenario, gpu, notes)}
    notes.stop_if_refused()
    return scenario.model_copy(update=update)


def _check_length(run: Run, counts_tokens: bool, notes: Notes) -> None:
    given = [name for name in _LENGTHS if getattr(run, name)]
    if not given:
        notes.refuse("run", "missing its length; give tokens, samples, steps, or epochs with dataset_samples")
    elif len(given) > 1:
        notes.refuse(f"run.{given[-1]}", f"give one length, not {' and '.join(given)}")
    elif run.tokens and not counts_tokens:
        notes.refuse("run.tokens", "this model's samples are not made of tokens; give samples or epochs")
    elif run.epochs and not run.dataset_samples:
        notes.refuse("run.epochs", "needs run.dataset_samples, the samples in one epoch")
    elif not run.epochs:
        notes.unused("run", run, "dataset_samples", "without run.epochs")


def _fill_run(scenario: Scenario, notes: Notes) -> Run:
    run = scenario.run
    failures = _USUAL_FAILURES_PER_GPU_YEAR
    run = notes.assume("run", run, "failures_per_gpu_year", failures, f"{failures:.3g}, as Meta saw on H100s")
    if run.failures_per_gpu_year:
        run = notes.assume("run", run, "restart_time", _USUAL_RESTART_S, format_span(_USUAL_RESTART_S))
    else:
        notes.unused("run", run, "restart_time", "without failures")
    if run.checkpoint_time is None:
        each, nodes = _USUAL_NODE_STORAGE_BYTES_PER_S, scenario.cluster.nodes
        run = notes.assume("run", run, "storage_rate", each * nodes, f"{format_rate(each)} for each node")
    else:
        notes.unused("run", run, "storage_rate", "beside run.checkpoint_time")
    if run.checkpoint_interval is None:
        notes.assumed["run.checkpoint_interval"] = "the best"
    return run


def _fill_price(scenario: Scenario, gpu: Gpu, notes: Notes) -> Price:
    price = scenario.price
    if price.gpu_hour and price.node_hour:
        notes.refuse("price.node_hour", "give one rent: gpu_hour or node_hour")
    if not price.is_rented and not price.is_owned:
        if price != Price(currency=price.currency):
            notes.warn("price has no effect without gpu_hour, node_hour or purchase.")
        return price
    if (
        (price.node_hour or price.purchase)
        and not gpu.is_cpu
        and _may_leave_gpus_idle(scenario.cluster, gpu, price)
    ):
        notes.warn(Aside("A price per node pays for the whole machine, even if the job leaves GPUs idle."))
    if server_nodes(scenario):
        text = "1, a server's node costs what a worker's does"
        price = notes.assume("price", price, "server_share", 1.0, text)
    if not price.is_rented:
        notes.unused("price", price, "network_node_hour", "without a rent")
    if price.is_owned:
        return _fill_ownership(price, gpu, scenario.cluster.gpus_per_node or 1, notes)
    notes.unused("price", price, "lifetime utilisation power kwh network_purchase", "without price.purchase")
    return price


def _may_leave_gpus_idle(cluster: Cluster, gpu: Gpu, price: Price) -> bool:
    """Only a preset says how many GPUs a machine has. Without one, a small rented node may be part of one."""
    used = cluster.gpus_per_node or 1
    if cluster.preset:
        return bool(used < find_preset(cluster.preset).cluster["gpus_per_node"])
    return price.is_rented and cluster.nodes == 1 and used < gpu.usual_gpus_per_node


def _fill_ownership(price: Price, gpu: Gpu, gpus_per_node: int, notes: Notes) -> Price:
    price = notes.assume("price", price, "lifetime", _USUAL_LIFETIME_S, format_span(_USUAL_LIFETIME_S))
    price = notes.assume("price", price, "utilisation", 1.0, "1, never idle")
    if not price.purchase and not price.kwh:
        notes.refuse("price.purchase", "with 0, electricity is the only cost; give a price.kwh above 0")
    elif not price.purchase and price.power == 0:
        notes.refuse("price.power", "must be above 0 with a purchase of 0, or the run would cost nothing")
    elif price.kwh is None:
        notes.warn("Electricity is left out of the cost of owning; give price.kwh.")
    elif price.power is None and gpu.tdp_w is None:
        notes.refuse("price.kwh", f"needs price.power, since {gpu.name} has no power limit on record")
    elif price.power is None and gpu.tdp_w:
        watts = _USUAL_POWER_OVER_GPUS * gpus_per_node * gpu.tdp_w
        price = notes.assume("price", price, "power", watts, f"{format_number(watts / 1000)} kW a node")
    return price
