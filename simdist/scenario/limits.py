"""How large anything may be. Each limit lies above what people bring, and below what would run away."""

from dataclasses import dataclass

from simdist.errors import LayoutError, Problem, ScenarioError


@dataclass(frozen=True)
class Limit:
    most: int
    counted: str  # what there may be so many of
    error: type[ScenarioError] = ScenarioError  # a `LayoutError` where another number of GPUs may do

    def check(self, count: float, key: str, hint: str = "", where: str = "") -> None:
        """Refuses `count` if it is too many. `key` is the one to change, and `hint` says how or why."""
        if count > self.most:
            raise self.refusal(count, key, hint, where)

    def refusal(self, count: float, key: str, hint: str = "", where: str = "") -> ScenarioError:
        """The error for too many. `count` is infinite if the counting stopped at the limit."""
        many = f"{round(count):,}" if count < 1e18 else "too many"
        cause = f"{many} {self.counted}; simdist takes at most {self.most:,}"
        return self.error(Problem(key, f"{cause}; {hint}" if hint else cause, where))


# One job.
GPUS = Limit(2**21, "GPUs")
GPUS_UNDER_CHANCE = Limit(2**18, "GPUs under jitter or network variation", LayoutError)
BLOCKS = Limit(10_000, "layers of a transformer")
LAYERS = Limit(20_000, "layers of a profile or a fully connected net")
PROFILE_ROWS = Limit(100_000, "lines of a profile, over all its batch sizes")
TENSORS = Limit(200_000, "tensors in a profile, over all its batch sizes")
STAGES = Limit(2048, "(virtual) stages")
CUTS = Limit(10**9, "ways to end a stage, where a pipeline has to be balanced")
PASSES = Limit(500_000, "forward passes of one replica's stages in a step", LayoutError)
ASYNCHRONOUS_WORKERS = Limit(1024, "asynchronous workers", LayoutError)
SERVERS = Limit(4096, "parameter servers, with their replicas")
CONNECTIONS = Limit(300_000, "connections between workers and servers", LayoutError)

# The work of one prediction, whichever keys it comes from.
REPLICA_OPS = Limit(3_000_000, "ops of one replica in a step", LayoutError)  # each takes about a kilobyte
OPS = Limit(6_000_000, "ops over all the unlike ranks, steps and draws", LayoutError)
SECONDS = Limit(600, "seconds of simulating, by estimate", LayoutError)
WIRING = Limit(40_000_000, "ranks and links over all the patterns of traffic", LayoutError)
EXACT_LAYER_PASSES = Limit(20_000_000, "layer passes in exact mode")

# Many predictions.
PREDICTIONS = Limit(10_000, "predictions, over all the sizes and answers")
SWEEP_POINTS = Limit(1_000_000, "points in a sweep")
PLAN_CANDIDATES = Limit(2000, "candidates, over all the machines, networks and sizes")
PLAN_VARIANTS = Limit(100, "machines, or networks, in a plan")
REPEATED_SECONDS = Limit(1200, "seconds of simulating for one curve or explanation, by estimate")
SEARCHED_LAYERS = Limit(10**8, "layers over all the layouts to search")
SEARCHED_SAMPLES = Limit(2**16, "samples for each GPU in a searched step", LayoutError)
SEARCHED_PASSES = Limit(10**7, "passes simulated in a search")  # past it, the search makes do with those
