"""Every layout that a search considers. All of them train the same model on the same global batch."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any, get_args

from simdist.errors import LayoutError, Problem, ScenarioError
from simdist.job.defaults import fill
from simdist.job.frameworks import Traits, traits_of
from simdist.job.layer_config import make_layer_config
from simdist.job.layout import check_batch_is_in_samples
from simdist.job.notes import Notes
from simdist.job.pipeline_schedules import PLAIN, SCHEDULES
from simdist.job.stack import has_fine_tuning_code
from simdist.models.transformer import Transformer
from simdist.scenario import limits
from simdist.scenario.keys import differences, value_at, with_values
from simdist.scenario.schema import Parallel, Recompute, Scenario, Sharding
from simdist.studies.search.choice import Choice, Ladder, fixed_keys, kept_value, sketched
from simdist.studies.search.launch.trainers import as_the_trainer_runs
from simdist.studies.search.ranked_layout import usable
from simdist.studies.search.stack import FRAMEWORK, Reach, shardings, variants

WIDEST_TENSOR = 16  # or a whole node, if that is more
FEWEST_CONTEXT_TOKENS = 1024  # on one GPU
MOST_PARAMETERS_WITH_SERVERS = 2e9
FEWEST_COUNTED_LAYERS = 100  # a layout of fewer is no cheaper to screen

# One that overlaps steps runs the optimizer before the gradients' norm is known, which is another training.
_SEARCHED_SCHEDULES = [name for name, schedule in SCHEDULES.items() if not schedule.overlaps_steps]

Mesh = tuple[int, int, int, int]  # tensor, context, pipeline, expert
Axes = tuple[
    list[Any], ...
]  # on one mesh: micro-batches, schedules, sequence, recomputation, syncs and variants


class Space:
    """Raises `ScenarioError` if no layout could mend the scenario, or its global batch cannot be told."""

    def __init__(self, scenario: Scenario, keep: Collection[str] = (), reach: Reach = Reach()) -> None:  # noqa: B008 (a tuple)
        if scenario.model.capture:
            cause = "a script decides its own layout; capture each one, or describe the model"
            raise ScenarioError(Problem("model.capture", cause))
        self.scenario, self._plain = scenario, fill(_without_layout(scenario), Notes())
        self.global_batch = scenario.training.global_batch or fill(scenario, Notes()).layout.global_batch
        self.gpus, self._node_gpus = self._plain.layout.gpus, self._plain.scenario.cluster.gpus_per_node or 1
        tokens = self._plain.architecture.training_defaults.seq_len and self._plain.scenario.training.seq_len
        check_batch_is_in_samples(scenario.training.global_batch, tokens, self.gpus)
        limits.SEARCHED_SAMPLES.check(self.global_batch / self.gpus, "training.global_batch")
        self.model, setting = self._plain.architecture, make_layer_config(self._plain)
        layers = self.model.layers(setting)
        self._layers = len(layers)
        self._is_small = self.model.parameters(setting) <= MOST_PARAMETERS_WITH_SERVERS
        self.gpu, self.reasons = self._plain.gpu, fixed_keys(scenario, self.model, keep)
        self.kept = {key: kept_value(scenario, key) for key in self.reasons}
        self.plain, self.reach, self.usable_bytes = self._plain.scenario, reach, usable(self.gpu.memory_bytes)
        self.is_fine_tune = has_fine_tuning_code(self.plain.software)
        self._variants = variants(scenario, self.plain, self.kept, reach)
        self.refusal: ScenarioError | None = None  # the first conflict with the scenario's other keys
        self._software: dict[tuple[Any, ...], tuple[str, int] | None] = {}

    def choices(self) -> Iterator[Choice]:
        """Every layout of `ladders`."""
        return itertools.chain.from_iterable(map(Ladder.choices, self.ladders()))

    def ladders(self) -> Iterator[Ladder]:
        """Raises `ScenarioError` before the first, if there are too many layouts to screen."""
        kept, axes, count = frozenset(self.kept), {}, 0
        for mesh in self._meshes():
            axes[mesh] = self._axes(mesh)
            count += math.prod(map(len, axes[mesh]))
            if count * max(self._layers, FEWEST_COUNTED_LAYERS) > limits.SEARCHED_LAYERS.most:
                raise limits.SEARCHED_LAYERS.refusal(
                    math.inf, "", "keep some of the layout's keys as they are"
                )
        ladders: Iterable[Ladder] = itertools.chain.from_iterable(
            itertools.starmap(self._on_mesh, axes.items())
        )
        if self.is_fine_tune or self.plain.software.trainer:
            ladders = dict.fromkeys(
                Ladder(first, part.larger)
                for ladder in ladders
                for part in _by_accumulation(ladder)
                if (first := self._for_the_trainer(part.first))
            )
        return filter(None, (self._runnable(ladder, kept) for ladder in ladders))

    def _runnable(self, ladder: Ladder, kept: frozenset[str]) -> Ladder | None:
        """With its framework, and only the layouts that this can run. Whoever keeps a key vouches for it."""
        if not (software := self._software_for(ladder)):
            return None
        (first, larger), traits = ladder, traits_of(*software)
        sizes = first.micro_batch, *larger
        if (known := traits.abilities) is not None:
            for key, need in _needs(first, self._layers - 2, bool(self.plain.software.compiled)):
                if need not in known and key not in kept:
                    return None
            if "parallel.schedule" not in kept:
                sizes = _scheduled(sizes, first, traits)
        if not sizes:
            return None
        first = first._replace(framework=software[0])
        return Ladder(first if sizes[0] == first.micro_batch else first.with_micro_batch(sizes[0]), sizes[1:])

    def _for_the_trainer(self, choice: Choice) -> Choice | None:
        """With the keys that the user's trainer would force; None if it cannot run this training so."""
        keys = dict(choice.variant)
        offloads = any(
            keys.get(key, value_at(self.plain, key))
            for key in ("training.offload", "training.offload_weights")
        )
        framework = str(keys.get(FRAMEWORK, self.plain.software.framework))
        levels = shardings(framework, self.gpus, offloads=offloads)
        if "sync.sharding" not in self.kept and choice.sharding not in levels:
            return None
        # Every activation would take hundreds of gigabytes of a host whose memory is seldom known.
        if keys.get("training.offload_activations") and choice.recompute == "none":
            return None
        asked = sketched(choice, self.scenario)
        if not (run := as_the_trainer_runs(asked)):
            return None
        forced = {name: new for name, _, new in differences(asked, run)}
        is_repeated = keys.get("sync.keep_gradients") and "sync.keep_gradients" in forced
        is_coarser = forced.get("training.master_weights") == "none" != self.plain.training.master_weights
        if choice.micro_batches > 1 and choice.sharding in ("zero2", "zero3"):
            forced["sync.keep_gradients"] = run.sync.keep_gradients  # said, and so not listed as assumed
        return None if is_repeated or is_coarser else choice._replace(variant=tuple((keys | forced).items()))

    def _options(self, key: str, usual: Iterable[Any]) -> list[Any]:
        return [self.kept[key]] if key in self.kept else list(usual)

    def _meshes(self) -> Iterator[Mesh]:
        tensors, contexts, experts = ([1], [1], [1]) if self.is_fine_tune else self._degrees()
        deepest = 1 if self.is_fine_tune else self._layers
        for tensor, context, pipeline, expert in itertools.product(
            self._options("parallel.tensor", tensors),
            self._options("parallel.context", contexts),
            self._options("parallel.pipeline", (one for one in divisors(self.gpus) if one <= deepest)),
            self._options("parallel.expert", experts),
        ):
            data, spare = divmod(self.gpus, tensor * context * pipeline)
            if not (spare or self.global_batch % data or self.gpus // pipeline % expert):
                yield tensor, context, pipeline, expert

    def _degrees(self) -> tuple[list[int], list[int], list[int]]:
        """Of tensor, context and expert parallelism: those that the model divides by."""
        widest = max(WIDEST_TENSOR, self._node_gpus)
        tensors = [one for one in divisors(self.gpus) if one <= widest]
        if not isinstance(self.model, Transformer):
            return tensors if "tensor" in self.model.features else [1], [1], [1]
        shape, tokens = self.model.shape, self._plain.scenario.training.seq_len or 1
        if "tensor" not in self.model.features:
            return [1], [1], divisors(shape.experts)
        # Ring attention needs a fused kernel, and deals each rank two pieces so that their work is equal.
        rings = self._plain.scenario.software.attention != "standard" and not shape.encoder
        contexts = range(2, tokens // FEWEST_CONTEXT_TOKENS + 1) if rings else ()
        return (
            [one for one in tensors if shape.tensor_divisor % one == 0],
            [1, *(one for one in contexts if tokens % (2 * one) == 0)],
            divisors(shape.experts),
        )

    def _axes(self, mesh: Mesh) -> Axes:
        tensor, context, pipeline, _ = mesh
        data = self.gpus // (tensor * context * pipeline)
        batch = self.global_batch // data
        is_selective = "selective" in self.model.features and not self.is_fine_tune
        recomputes = [one for one in get_args(Recompute) if one != "selective" or is_selective]
        return (
            [size for size in self._options("training.micro_batch", divisors(batch)) if batch % size == 0],
            list(self._schedules(pipeline)),
            self._sequences(tensor),
            self._options("training.recompute", recomputes),
            list(self._syncs(mesh, data)),
            self._variants,
        )

    def _on_mesh(self, mesh: Mesh, axes: Axes) -> Iterator[Ladder]:
        data, (sizes, *others) = self.gpus // math.prod(mesh[:3]), axes
        if not sizes:
            return
        larger, passes = tuple(sizes[1:]), self.global_batch // data // sizes[0]
        for schedule, sequence, recompute, sync, variant in itertools.product(*others):
            keys = *mesh, sizes[0], *schedule, sequence, recompute, *sync
            yield Ladder(Choice._make((*keys, data, passes, "other", variant)), larger)  # no framework yet

    def _schedules(self, pipeline: int) -> Iterator[tuple[Any, int]]:
        """With their virtual stages: two, or as many as deal out the blocks or all the layers evenly."""
        if pipeline == 1:
            yield PLAIN.name, 1
            return
        dealt = (
            divisors(self._layers - 2) + divisors(self._layers) if isinstance(self.model, Transformer) else []
        )
        even = {chunks // pipeline for chunks in dealt if chunks % pipeline == 0}
        for schedule, virtual in itertools.product(
            self._options("parallel.schedule", _SEARCHED_SCHEDULES),
            self._options("parallel.virtual_stages", sorted({1, 2} | even)),
        ):
            record = SCHEDULES[schedule]
            suits = record.takes_virtual_stages(virtual) and (virtual > 1) == (record.virtual_stages > 1)
            if suits and virtual * pipeline <= self._layers:
                yield schedule, virtual

    def _sequences(self, tensor: int) -> list[bool]:
        if tensor == 1 or "sequence" not in self.model.features:
            return [False]
        return self._options(
            "parallel.sequence", [True] if self.scenario.parallel.tensor_overlap else [False, True]
        )

    def _syncs(self, mesh: Mesh, data: int) -> Iterator[tuple[Any, int | None, str, int | None]]:
        """Sharding and its group, then the kind and its servers."""
        lockstep, pipeline, nodes = mesh[0] * mesh[1], mesh[2], self.scenario.cluster.nodes
        # Under a pipeline, zero2 and zero3 are the same thing, and shards move too rarely for groups to pay.
        levels = [one for one in get_args(Sharding) if one != "zero2" or pipeline == 1]
        groups = [one for one in divisors(data)[1:-1] if one * lockstep % self._node_gpus == 0]
        expert_span = mesh[3] * (mesh[0] if data * mesh[1] % mesh[3] == 0 else 1)  # with its tensor ranks
        served = self._is_small and math.prod(mesh) == 1 and nodes > 1 and not self.is_fine_tune
        for kind, sharding in itertools.product(
            self._options("sync.kind", ["allreduce", "ps"] if served else ["allreduce"]),
            self._options("sync.sharding", levels if data * mesh[1] > 1 or self.is_fine_tune else ["none"]),
        ):
            hybrid = sharding in ("zero2", "zero3") and pipeline == 1
            sizes = self._options("sync.shard_group", [None, *groups] if hybrid else [None])
            counts = self._options(
                "sync.servers", sorted({nodes, *(2**n for n in range(nodes.bit_length()))})
            )
            for group, servers in itertools.product(
                sizes if sharding != "none" else [None], counts if kind == "ps" else [None]
            ):
                if not group or (data % group == 0 and group * lockstep % expert_span == 0):
                    yield sharding, group, kind, servers

    def _software_for(self, ladder: Ladder) -> tuple[str, int] | None:
        """The framework and year that it resolves to, or None if the scenario's other keys forbid it."""
        first = ladder.first
        key = (
            (first.tensor > 1, first.context > 1, first.pipeline > 1, first.expert > 1),
            (first.sequence, first.kind, first.sharding, first.variant),
        )
        for choice in () if key in self._software else ladder.choices():
            try:
                software = fill(sketched(choice, self.scenario), Notes()).scenario.software
            except LayoutError:  # this one's numbers, which says nothing of others like it
                continue
            except ScenarioError as error:
                self._software[key], self.refusal = None, self.refusal or error
            else:
                assert software.framework and software.year
                self._software[key] = software.framework, software.year
            break
        return self._software.get(key)


@cache
def divisors(number: int) -> list[int]:
    """All of them, smallest first."""
    small = [one for one in range(1, math.isqrt(number) + 1) if number % one == 0]
    return sorted({*small, *(number // one for one in small)})


def _without_layout(scenario: Scenario) -> Scenario:
    """Plain data parallelism, which works on any number of GPUs, in the code that the scenario has."""
    batch: dict[str, Any] = {"micro_batch": None, "accumulation": None, "global_batch": None}
    training = scenario.training.model_copy(update=batch | {"recompute": "none", "offload_weights": False})
    sync = scenario.sync.model_copy(update={"sharding": "none", "shard_group": None})
    plain = scenario.model_copy(update={"parallel": Parallel(), "training": training, "sync": sync})
    with suppress(ScenarioError):  # its own layout may not work
        return with_values(
            plain, {"software.model_code": fill(scenario, Notes()).scenario.software.model_code}
        )
    return plain


def _by_accumulation(ladder: Ladder) -> list[Ladder]:
    """A trainer may run a step of one pass differently, so that layout stands alone."""
    first, larger = ladder
    if first.micro_batch * first.micro_batches not in larger:
        return [ladder]
    return [Ladder(first, larger[:-1]), Ladder(first.with_micro_batch(larger[-1]))]


def _needs(choice: Choice, blocks: int, compiled: bool) -> Iterator[tuple[str, str]]:
    """Each ability that is needed, after the key that asks for it."""
    for axis in ("tensor", "context", "expert"):
        if getattr(choice, axis) > 1:
            yield f"parallel.{axis}", axis
    if choice.pipeline > 1:
        yield "parallel.schedule", choice.schedule
        if compiled and SCHEDULES[choice.schedule].splits_backward:
            yield "parallel.schedule", "compiled+split_backward"
    if blocks % (choice.pipeline * choice.virtual_stages):
        yield "parallel.virtual_stages" if choice.virtual_stages > 1 else "parallel.pipeline", "uneven_stages"
    if choice.pipeline == 2 and choice.virtual_stages > 1:
        yield "parallel.virtual_stages", "two_interleaved_stages"
    if choice.sequence:
        yield "parallel.sequence", "sequence"
    elif choice.tensor > 1 and choice.expert > 1:
        yield "parallel.sequence", "experts_without_sequence"
    if choice.recompute != "none":
        yield "training.recompute", choice.recompute
    if choice.sharding != "none":
        piped = choice.pipeline > 1 and choice.sharding != "zero1"
        yield "sync.sharding", "pipeline+" * piped + choice.sharding
    if choice.expert > 1:
        yield "sync.sharding", f"expert+{choice.sharding}"
    if choice.shard_group:
        yield "sync.shard_group", "shard_group"
    if choice.kind == "ps":
        yield "sync.kind", "servers"


def _scheduled(sizes: tuple[int, ...], choice: Choice, traits: Traits) -> tuple[int, ...]:
    """The micro-batches that make a number of passes which the schedule and the framework take."""
    batch, stages = choice.micro_batch * choice.micro_batches, choice.pipeline
    if (schedule := SCHEDULES[choice.schedule]).wants_whole_rounds:
        return tuple(size for size in sizes if batch // size % stages == 0)
    fewest = max(schedule.fewest_rounds, traits.needs_full_pipeline) * stages
    return tuple(size for size in sizes if batch // size >= fewest)
