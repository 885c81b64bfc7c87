"""Each program's cases, with the finding that each should get. A model wrote the programs and these labels."""

from typing import NamedTuple


class Case(NamedTuple):
    name: str
    program: str
    launcher: str  # `alone`, `-n`, `gpu` for an idle GPU, `busy-gpu`, `torchrun`, `accelerate`, `shell` or `spawn`.
    kind: str | None  # None if it is healthy.
    rank: int | None  # The one at fault, if only one is.


def _cases(program, launcher, by_kind):
    """A name that ends in `@1` blames that rank."""
    for kind, names in by_kind.items():
        for name, _, rank in (each.partition("@") for each in names.split()):
            yield Case(name, program, launcher, kind, int(rank) if rank else None)


_CLASSIFIER = {
    "non-finite": "corrupt-sample log-of-zero root-of-zero overflowing-forward",
    "diverging": "growing-rate reversed-gradients unscaled-shard",
    "not-learning": "copied-model replaced-head unstepped-warm-up zeroed-too-soon no-step",
    "input-bound": "slow-decoding slow-collate too-few-workers",
    "hang": "deadlock dead-producer silent-server stuck-worker",
    "memory-growth": "kept-losses kept-predictions",
    "out-of-memory": "huge-batch huge-table",
    None: "frozen-body linear-probe warm-restarts slow-warm-up decay-to-zero skipped-steps skipped-batches loss-spikes "
    "new-tasks batch-of-one long-accumulation averaged-weights prefetched some-loading filling-cache long-evaluation "
    "long-upload frequent-evaluation",
}
_PARALLEL = {
    "same-data": "no-sampler wrong-rank fsdp-no-sampler",
    "ranks-differ": "bypass chief-clips no-wrapper",
    "straggler": "slow-device@1 slows-down@1 slow-disk@1 chief-logs-images@0 fsdp-slow-device@1",
    "input-bound": "all-starved",
    "hang": "rank-1-starves@1 lone-barrier@0",
    "non-finite": "rank-1-nan fsdp-rank-1-nan",
    "out-of-memory": "rank-1-too-large@1",
    None: "ddp fsdp tensor-parallel own-all-reduce ensemble local-sgd zero accumulation uneven-lengths chief-saves "
    "long-evaluation-of-chief long-compilation",
}
_UNUSUAL = {
    "not-learning": "gan-wrong-parameters",
    None: "gan wgan dqn-deque dqn-list dqn-array ppo folds rate-finder lbfgs attack by-hand annealed-vae",
}
_ACCELERATE = {"same-data": "unprepared-loader", "input-bound": "accelerate-starved", None: "accelerate"}
_TRAINER = {
    "non-finite": "trainer-masked-labels",
    "input-bound": "trainer-starved",
    "not-learning": "trainer-other-model",
    None: "trainer",
}
_LIGHTNING = {
    "diverging": "lightning-growing-rate",
    "input-bound": "lightning-starved",
    "memory-growth": "lightning-kept-outputs",
    None: "lightning",
}
CASES = [
    *_cases("classifier.py", "alone", _CLASSIFIER),
    *_cases("classifier.py", "gpu", {"idle-gpu": "on-the-cpu"}),
    *_cases("classifier.py", "busy-gpu", {None: "on-the-gpu"}),
    *_cases("unusual.py", "alone", _UNUSUAL),
    *_cases("gpt.py", "alone", {"diverging": "rate-typo", "input-bound": "slow-get-batch", None: "gpt"}),
    *_cases("gpt.py", "-n", {"same-data": "one-seed", "ranks-differ": "never-synced", None: "gpt-ddp"}),
    *_cases("parallel.py", "-n", _PARALLEL),
    *_cases("parallel.py", "torchrun", {"hang": "torchrun-rank-1-starves@1"}),
    *_cases("parallel.sh", "shell", {"straggler": "shell-slow-device@1"}),
    *_cases("parallel.py", "spawn", {"same-data": "spawn-no-sampler", "out-of-memory": "spawn-rank-1-too-large@1"}),
    *_cases("with_accelerate.py", "-n", _ACCELERATE),
    *_cases("with_accelerate.py", "accelerate", {"ranks-differ": "unprepared-model"}),
    *_cases("with_trainer.py", "alone", _TRAINER),
    *_cases("with_lightning.py", "alone", _LIGHTNING),
    *_cases("with_jax.py", "alone", {"non-finite": "jax-high-rate", "hang": "jax-stuck", None: "jax"}),
    *_cases("with_tensorflow.py", "alone", {"diverging": "keras-growing-rate", None: "keras"}),
]
