"""What a `sync` block cannot combine, what it sets in vain, and where it changes the mathematics."""

from simdist.job.notes import Notes
from simdist.scenario import limits
from simdist.scenario.schema import Scenario, Sync

_SERVER_KEYS = "servers colocated server_replicas placement backup_workers"
_SPEED_ONLY = "simdist predicts speed, not convergence"


def check_sync(scenario: Scenario, by_layer: bool, notes: Notes) -> None:
    """`by_layer` is whether sharded weights are gathered for each layer in every pass."""
    limits.SERVERS.check((scenario.sync.servers or 1) * scenario.sync.server_replicas, "sync.servers")
    _refuse_conflicts(scenario, notes)
    _warn_of_unused_keys(scenario.sync, by_layer, notes)
    _warn_of_changed_mathematics(scenario.sync, notes)


def _refuse_conflicts(scenario: Scenario, notes: Notes) -> None:
    sync, parallel = scenario.sync, scenario.parallel
    served, sharded = sync.kind == "ps", sync.sharding != "none"
    encoded = sync.compression.kind not in ("none", "fp16")
    conflicts = (
        ("sync.sharding", sharded and sync.kind != "allreduce", f"ZeRO needs all-reduce, not {sync.kind}"),
        ("sync.compression", sharded and encoded, "ZeRO's reduce-scatter can only be cut to 16 bits"),
        ("sync.sparse", sharded and sync.sparse, "ZeRO shards dense gradients only"),
        ("sync.priority", sharded and sync.priority, "ZeRO has an order of its own"),
        ("sync.priority", sync.priority and sync.overlap is False, "it needs sync.overlap"),
        ("sync.priority", sync.priority and sync.every_pass, "it cannot be combined with sync.every_pass"),
        ("sync.local_reduce", sharded and sync.local_reduce == "cpu", "ZeRO sums on the GPUs"),
        (
            "sync.local_reduce",
            not served and sync.local_reduce == "none",
            "only workers of servers can skip it",
        ),
        ("sync.mode", not served and sync.mode != "sync", f"{sync.mode} training needs sync.kind: ps"),
        (
            "sync.staleness",
            sync.mode == "bounded" and sync.staleness is None,
            "missing; give the bound, in steps",
        ),
        ("sync.backup_workers", sync.mode != "sync" and sync.backup_workers, "they need sync.mode: sync"),
        (
            "sync.backup_workers",
            parallel.pipeline > 1 and sync.backup_workers,
            "not modelled with a pipeline",
        ),
        ("sync.every_pass", sync.every_pass and parallel.pipeline > 1, "a pipeline synchronises once a step"),
        ("sync.every_pass", sync.every_pass and sync.kind != "allreduce", "it needs sync.kind: allreduce"),
        ("parallel.expert", served and parallel.expert > 1, "parameter servers for experts are not modelled"),
        (
            "training.offload",
            served and scenario.training.offload,
            "servers already run the optimizer on CPUs",
        ),
    )
    for key, applies, cause in conflicts:
        if applies:
            notes.refuse(key, cause)


def _warn_of_unused_keys(sync: Sync, by_layer: bool, notes: Notes) -> None:
    unused = (
        (sync.kind != "ps", _SERVER_KEYS, "unless sync.kind is ps"),
        (sync.kind != "local-sgd", "period block_momentum", "unless sync.kind is local-sgd"),
        (sync.kind == "local-sgd", "overlap bucket priority sparse", "on local SGD"),
        (sync.kind == "ps" or sync.sharding != "none", "algorithm", "with servers or sharding"),
        (sync.mode != "bounded", "staleness", "unless sync.mode is bounded"),
        (sync.sharding == "none", "shard_group", "without sync.sharding"),
        (not by_layer, "prefetch", "unless sync.sharding is zero3, without a pipeline"),
        (by_layer and sync.overlap is False, "prefetch", "without sync.overlap"),
        (by_layer, "bucket", "under zero3, which sends a layer at a time"),
        (sync.sharding in ("zero2", "zero3"), "every_pass", "under zero2 and zero3, which always do so"),
    )
    for applies, keys, reason in unused:
        if applies:
            notes.unused("sync", sync, keys, reason)


def _warn_of_changed_mathematics(sync: Sync, notes: Notes) -> None:
    changes = (
        (
            sync.compression.kind not in ("none", "fp16"),
            f"Compression ({sync.compression.kind}) loses information",
        ),
        (sync.kind == "local-sgd", "Local SGD lets the replicas drift between averagings"),
        (sync.mode != "sync", "Asynchronous workers apply stale gradients"),
        (sync.kind == "ps" and sync.backup_workers > 0, "The slowest workers' gradients are dropped"),
    )
    for applies, change in changes:
        if applies:
            notes.warn(f"{change}, which changes the mathematics: {_SPEED_ONLY}.")
