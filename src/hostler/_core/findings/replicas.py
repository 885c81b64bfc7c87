"""`same-data` and `ranks-differ`, from the ranks' digests of their inputs and weights."""

from __future__ import annotations

from collections import Counter

from hostler._core.protocol.findings import Finding, Sample

_STEPS_OF_DATA = 10
_LONGEST_PERIOD = 130  # Ranks that average their weights only now and then do so at least this often.
_MOST_OPEN = 5000  # Samples that some rank has not sent yet.
# For each cause: for how many samples in a row the weights must differ, what was seen, and what to try.
_CAUSES = {
    "bypass": (
        5,
        "no forward pass has gone through DistributedDataParallel, so the gradients are not averaged",
        "call the wrapper itself, and not its `.module` or the model that it wraps",
    ),
    "no-sync": (
        _LONGEST_PERIOD,
        "the gradients are never averaged",
        "leave `no_sync` before each step's last forward pass",
    ),
    "no-wrapper": (_LONGEST_PERIOD, "nothing averages the gradients", "wrap the model in DistributedDataParallel"),
    "": (
        20,
        "DistributedDataParallel does average the gradients",
        "give all ranks the same rate, schedule and optimizer state, and look for code that changes weights on one",
    ),
}


class ReplicaWatch:
    def __init__(self) -> None:
        self._open: dict[tuple[str, tuple[int, ...], int], dict[int, int]] = {}  # Each rank's digest.
        self._shared: dict[tuple[str, tuple[int, ...]], list[int | None]] = {}  # Each step's, if all had the same.
        self._differing: dict[tuple[int, ...], list[int]] = {}  # The latest steps in a row.

    def add(self, rank: int, sample: Sample) -> Finding | None:
        ranks = tuple(sample["ranks"])
        if len(ranks) < 2:
            return None
        if len(self._open) > _MOST_OPEN:
            del self._open[next(iter(self._open))]
        digests = self._open.setdefault(key := (sample["of"], ranks, sample["step"]), {})
        digests[rank] = sample["digest"]
        if len(digests) < len(ranks):
            return None
        del self._open[key]
        if sample["of"] == "weights":
            return self._weights(ranks, sample, digests)
        shared = self._shared.setdefault((sample["of"], ranks), [])
        shared.append(sample["digest"] if len(set(digests.values())) == 1 else None)
        return self._data(ranks, sample)

    def _data(self, ranks: tuple[int, ...], sample: Sample) -> Finding | None:
        inputs, losses = (self._shared.get((kind, ranks), []) for kind in ("inputs", "loss"))
        if len(inputs) < _STEPS_OF_DATA or None in inputs:
            return None
        # A model may get one whole graph at each step, while each rank's loss is of other nodes.
        if len(set(inputs)) == 1 and (len(losses) < _STEPS_OF_DATA or None in losses):
            return None
        message = (
            f"all {len(ranks)} ranks have given the model the same {len(inputs)} batches, in {sample['place']}, so "
            "they learn no more than one would; give the loader a DistributedSampler, or add the rank to its seed"
        )
        return {"kind": "same-data", "rank": None, "step": sample["step"], "message": message}

    def _weights(self, ranks: tuple[int, ...], sample: Sample, digests: dict[int, int]) -> Finding | None:
        steps, counts = self._differing.setdefault(ranks, []), Counter(digests.values())
        steps[:] = [*steps[-300:], sample["step"]] if len(counts) > 1 else []
        needed, seen, advice = _CAUSES[sample.get("cause", "")]
        if len(steps) < needed:
            return None
        odd = [rank for rank, digest in digests.items() if counts[digest] == 1]
        rank = odd[0] if len(odd) == 1 else None
        whose = (
            "the ranks' weights have differed"
            if rank is None
            else f"rank {rank}'s weights have differed from the others'"
        )
        message = f"{whose} since step {steps[0]}, after {sample['place']}: {seen}; {advice}"
        return {"kind": "ranks-differ", "rank": rank, "step": steps[0], "message": message}
