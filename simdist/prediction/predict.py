"""How fast will this scenario train, where does the time go, and does it fit?"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property, partial
from typing import Any

from simdist.cost.constants import constants
from simdist.files.versions import SCENARIO
from simdist.formatting import format_size, gravest_first
from simdist.job.factors import adjusted
from simdist.job.job import Job
from simdist.job.memory import MemoryUse
from simdist.job.resolve import Resolved, resolve
from simdist.prediction.arguments import at_size, opened
from simdist.prediction.baselines.factors import FACTORS
from simdist.prediction.baselines.findings import Finding, baseline_warnings, findings
from simdist.prediction.baselines.fit import BaselineFit, fit_baselines
from simdist.prediction.bottleneck import USEFUL, bottleneck
from simdist.prediction.display import Displayed
from simdist.prediction.draw import Draw
from simdist.prediction.draws import simulate_draws
from simdist.prediction.exposure import Exposure, exposure
from simdist.prediction.interval import UNVALIDATED_WIDENING, bounds, unvalidated
from simdist.prediction.next_measurement import NextMeasurement, next_measurement
from simdist.prediction.steady_state import SteadyState, mean_of, steady_state
from simdist.prediction.whole_run import Figure, WholeRun, whole_run
from simdist.scenario.loading import Source, to_mapping
from simdist.scenario.schema import Scenario
from simdist.schedules.variation import usual_pace

DOES_NOT_FIT = "Out of memory"


@dataclass(frozen=True)
class BusiestLink:
    name: str
    utilisation: float  # the share of the step in which it would be full


@dataclass(frozen=True, repr=False)
class Prediction(Displayed):
    """What `predict` found. Times are in seconds and sizes in bytes."""

    name: str | None
    gpus: int
    parameters: int
    step_s: float
    step_s_low: float  # these two hold 80% of real runs
    step_s_high: float
    next_measurement: NextMeasurement | None  # where that interval is wide
    samples_per_s: float
    tokens_per_s: float | None
    tflops_per_gpu: float | None
    mfu: float | None
    breakdown_s: dict[str, float]
    bottleneck: str
    estimated_share: float  # of a capture's time on the GPU, in operators that are only estimated
    busiest_link: BusiestLink | None
    memory_bytes: int
    memory_by_part: dict[str, int]
    memory_peak: str  # when in the step the fullest GPU holds that much
    memory_needed_bytes: int
    memory_reserved_bytes: int | None  # what a captured script's allocator takes where there is room
    memory_capacity_bytes: int
    host_memory_bytes: int  # that the fullest node holds for offloading
    host_capacity_bytes: int | None
    fits: bool | None  # None where the activations are not known
    staleness: float | None
    staleness_worst: float | None
    server_bytes: tuple[float, ...]
    run: WholeRun | None  # if the scenario has one
    factors: dict[str, Finding]  # what the baselines showed
    warnings: tuple[str, ...]
    assumed: dict[str, str]
    scenario: Scenario

    @property
    def is_too_large(self) -> bool:
        """Whether it is known not to fit."""
        return self.fits is False

    @property
    def samples_per_s_interval(self) -> tuple[float, float]:
        samples = self.samples_per_s * self.step_s
        return samples / self.step_s_high, samples / self.step_s_low

    def to_dict(self) -> dict[str, Any]:
        """As JSON values. Its `scenario` loads again, and gives the same prediction."""
        return {one.name: getattr(self, one.name) for one in fields(self)} | {
            "busiest_link": self.busiest_link and asdict(self.busiest_link),
            "next_measurement": self.next_measurement and asdict(self.next_measurement),
            "factors": {name: asdict(finding) for name, finding in self.factors.items()},
            "run": self.run and self.run.to_dict(),
            "server_bytes": list(self.server_bytes),
            "warnings": list(self.warnings),
            "scenario": SCENARIO.stamp | to_mapping(self.scenario),
        }


def predict(scenario: Source, *, gpus: int | None = None, exact: bool = False) -> Prediction:
    """Predicts a scenario: a path, the name of a shipped example, or a mapping.

    `gpus` replaces its size. In `exact` mode every rank is simulated, and nothing is folded. Bad input raises
    `ScenarioError`.
    """
    with opened(scenario) as written:
        return FittedScenario(at_size(written, gpus), fit_baselines(written), exact=exact).prediction


@dataclass(eq=False)
class FittedScenario:
    """The one way from a scenario to its prediction. Each stage is made when it is first needed.

    `fit` comes from the scenario as it was written, so that a variant of it never rewrites the baselines.
    Any stage raises `ScenarioError` for what simdist refuses.
    """

    scenario: Scenario
    fit: BaselineFit
    exact: bool = field(default=False, kw_only=True)

    @cached_property
    def resolved(self) -> Resolved:
        return resolve(self.scenario)

    @cached_property
    def job(self) -> Job:
        """As it runs on the machine that the baselines describe."""
        return adjusted(self.resolved.job, self.fit.factors_for(self.resolved))

    @property
    def prediction(self) -> Prediction:
        return self._outcome[0]

    @property
    def exposure(self) -> Exposure:
        """What the prediction's error depends on."""
        return self._outcome[1]

    def simulate(self) -> list[Draw]:
        """Its draws, which are too large to keep. The prediction then needs no simulation of its own."""
        draws = list(simulate_draws(self.job, exact=self.exact))
        self._outcome = _predicted(self.resolved, self.fit, self.job, mean_of(draws))
        return draws

    @cached_property
    def _outcome(self) -> tuple[Prediction, Exposure]:
        return _predicted(self.resolved, self.fit, self.job, steady_state(self.job, exact=self.exact))


def _predicted(
    resolved: Resolved, fit: BaselineFit, job: Job, simulated: SteadyState
) -> tuple[Prediction, Exposure]:
    training, inherited = resolved.scenario.training, fit.carried_to(resolved)
    state = simulated.stretched(inherited.scale, inherited.unexplained_s)
    exposed, untried = exposure(resolved, job, state, fit, inherited), unvalidated(resolved)
    widening = UNVALIDATED_WIDENING if untried else 1.0
    interval_of = partial(bounds, fitted=constants("uncertainty", "default"), widening=widening)
    low, high = interval_of(exposed)
    samples_per_s = resolved.samples_per_step / state.step_s
    flops_per_gpu = resolved.flops_per_sample * samples_per_s / job.layout.gpus or None
    # A CPU has no datasheet, only rates that some kernels reached.
    peak_flops = None if job.gpu.is_cpu else job.gpu.peak_flops(training.precision or "fp32")
    tokens = resolved.tokens_per_sample
    memory = MemoryUse.of(job)
    links = [BusiestLink(name, share) for (_, name), share in state.utilisation.items() if share]
    mean_staleness, worst_staleness = state.staleness or (None, None)
    run = whole_run(resolved, Figure(1.0, low, high).times(state.step_s))
    prediction = Prediction(
        name=resolved.scenario.name or resolved.model_title,
        gpus=job.layout.gpus,
        parameters=resolved.parameters,
        step_s=state.step_s,
        step_s_low=state.step_s * low,
        step_s_high=state.step_s * high,
        next_measurement=next_measurement(resolved, memory, exposed, interval_of),
        samples_per_s=samples_per_s,
        tokens_per_s=tokens and samples_per_s * tokens,
        tflops_per_gpu=flops_per_gpu and flops_per_gpu / 1e12,
        mfu=flops_per_gpu and peak_flops and flops_per_gpu / peak_flops,
        breakdown_s=state.breakdown_s,
        bottleneck=bottleneck(state.breakdown_s, _excused_s(resolved, fit, job, state)),
        estimated_share=resolved.estimated_share,
        busiest_link=max(links, key=lambda link: round(link.utilisation, 9), default=None),
        memory_bytes=sum(memory.by_part.values()),
        memory_by_part=memory.by_part,
        memory_peak=memory.when,
        memory_needed_bytes=memory.needed_bytes,
        memory_reserved_bytes=job.replay.reserved_bytes if job.replay else None,
        memory_capacity_bytes=memory.capacity_bytes,
        host_memory_bytes=memory.host_bytes,
        host_capacity_bytes=memory.host_capacity_bytes,
        # A parameter count gives the weights, but not the activations.
        fits=None
        if resolved.scenario.model.parameters and not memory.is_too_large
        else not memory.is_too_large,
        staleness=mean_staleness,
        staleness_worst=worst_staleness,
        server_bytes=state.server_bytes,
        run=run,
        factors=findings(fit, resolved, job),
        warnings=gravest_first(
            *_memory_warnings(memory),
            *baseline_warnings(fit, resolved, inherited),
            *_range_warning(untried),
            *(run.warnings if run else ()),
            *resolved.notes.warnings,
            *state.warnings,
        ),
        assumed=resolved.notes.assumed,
        scenario=resolved.scenario,
    )
    return prediction, exposed


def _excused_s(resolved: Resolved, fit: BaselineFit, job: Job, state: SteadyState) -> float:
    """The unevenness that any cluster is assumed to have must not hide a link that runs showed to be slow."""
    if not any(FACTORS[name].is_link and one.is_ailing for name, one in fit.estimates_for(resolved).items()):
        return 0.0
    return (usual_pace(job) - 1) * sum(state.breakdown_s[cause] for cause in USEFUL)


def _range_warning(untried: list[str]) -> list[str]:
    if not untried:
        return []
    return [
        f"simdist has not been checked against runs with {' or '.join(untried)}, so the interval is wider."
    ]


def _memory_warnings(memory: MemoryUse) -> Iterator[str]:
    def size(size_bytes: float) -> str:
        return format_size(size_bytes, binary=True)

    if memory.overfills_gpu:
        excess, capacity = size(memory.needed_bytes - memory.capacity_bytes), size(memory.capacity_bytes)
        lack = f"the fullest GPU needs {excess} more than its {capacity}"
        yield f"{DOES_NOT_FIT}: {lack}. It is timed as if it did fit."
    need = f"needs {size(memory.host_bytes)} of RAM on a node"
    if memory.host_capacity_bytes is None and memory.host_bytes:
        yield f"Offloading {need}. Give cluster.host_memory to have that checked."
    elif memory.host_capacity_bytes and memory.overfills_host:
        yield f"{DOES_NOT_FIT}: offloading {need}, which has {size(memory.host_capacity_bytes)}."
