"""What a sweep searches, and how it scores its trials."""

from __future__ import annotations

import dataclasses
import pickle
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hostler._core.errors import UsageError, naming
from hostler._core.job.job import Job
from hostler._core.options.fields import as_flag, pick
from hostler._core.store.folder import Folder
from hostler._core.supervisor.scraping import MetricScraper
from hostler._core.sweep.directions import is_score, name_in_pattern
from hostler._core.sweep.points import Seeds
from hostler._core.sweep.scores import describe_score
from hostler._core.sweep.settings import LISTING_SAMPLERS, SearchOptions, SweepLimits
from hostler._core.sweep.spaces import EarlyTerminate, SpaceFunction, Spaces, spaces_from_json, spaces_to_json
from hostler._core.sweep.spaces.data import brief
from hostler._core.sweep.spaces.kinds import are_lists
from hostler._core.sweep.spaces.listing import on_grid
from hostler._core.sweep.spaces.parsing import parse_point
from hostler._core.sweep.spaces.relations import check_point, check_relations, top_names
from hostler._core.sweep.tasks import Tasks

OBJECTS_FILE = "search.pickle"


@dataclass(frozen=True)
class SweepSpec:
    """The part of a sweep that is fixed when it begins, and is kept in its `run.json`."""

    spaces: Spaces | SpaceFunction
    options: SearchOptions
    goal: float | None = None  # A value that ends the sweep.
    command: tuple[str, ...] | None = None  # From a W&B file: the arguments, with their macros.
    program: str | None = None
    sets_wandb_config: bool = False  # A trial's parameters also reach `wandb.config`.
    variables: Mapping[str, str] = field(default_factory=dict)  # For each trial, unless they are set already.
    first_seed: int | None = None  # An earlier sweep's, in the place of `--seed`.
    has_direction: bool = True  # Else nothing has said that lower is better.
    has_default_metric: bool = False  # It comes from a file or a variable.
    outdated: str | None = None  # Why the trials of `--from` cannot be compared with this sweep's.
    call: Mapping[str, Any] | None = None  # The digests of a Python caller's function and arguments.

    @property
    def directions(self) -> list[str]:
        options = self.options
        return list(
            options.directions or ["maximize" if options.maximize else "minimize"] * max(len(options.metric), 1)
        )

    @property
    def tasks(self) -> Tasks:
        return Tasks.of(self.spaces, self.options.across)

    @property
    def searched(self) -> Spaces | SpaceFunction:
        """The spaces that the sampler draws from."""
        return self.spaces if callable(self.spaces) else self.tasks.searched(self.spaces)

    @property
    def lists_points(self) -> bool:
        """Whether it is a grid or an ablation, and so ends by itself."""
        if self.options.sampler is None:
            return not callable(self.spaces) and are_lists(self.spaces)
        return self.options.sampler in LISTING_SAMPLERS

    def with_direction(self) -> SweepSpec:
        """Return the spec with the directions that the metrics' names tell, unless it has been given any."""
        options = self.options
        names = options.metric or ([name_in_pattern(options.metric_regex)] if options.metric_regex else [])
        if self.has_direction or not names:
            return self
        directions = tuple("maximize" if is_score(name) else "minimize" for name in names)
        if len(names) == 1:
            options = dataclasses.replace(options, maximize=directions == ("maximize",))
        else:
            options = dataclasses.replace(options, directions=directions)
        return dataclasses.replace(self, options=options, has_direction=True)

    def describe_objective(self) -> str:
        options = self.options
        unnamed = "the value of --metric-regex" if options.metric_regex else "the result"
        names = options.metric or [unnamed] * len(self.directions)
        if options.score not in (None, "last") and options.metric:
            names = [describe_score(options.score, name) for name in names]
        text = " and ".join(f"{way} {name}" for way, name in zip(self.directions, names, strict=True))
        if self.tasks:
            text += f", for each {self.tasks.name}"
        return f"{text} (the default metric)" if self.has_default_metric else text

    def seeds(self, job: Job) -> Seeds:
        first = (job.settings.seed or 0) if self.first_seed is None else self.first_seed
        return Seeds(self.options.seeds, self.options.finalists, first)

    def check(self, job: Job, limits: SweepLimits) -> None:
        options = self.options
        fixed = flags_given(job)
        for name in () if callable(self.spaces) else top_names(self.spaces):
            if name.replace("-", "_") in fixed:
                raise UsageError(f"{name} is both searched and given as {as_flag(name)}: keep one")
        if options.pass_as and (job.target.binds_arguments or self.command is not None):
            raise UsageError("--pass-as is for a script without a sweep file's `command`: leave it out")
        if options.code and not options.from_:
            raise UsageError("--code says which code a sweep --from another runs: add --from, or leave it out")
        if options.directions and options.maximize:
            raise UsageError("give --maximize or --directions, not both")
        if options.metric and len(options.metric) != len(self.directions):
            raise UsageError(f"--directions needs one entry for each of the {len(options.metric)} metrics")
        if (
            options.metric_regex
            and len(self.directions) > 1
            and not all(f"(?P<{name}>" in options.metric_regex for name in options.metric or [""])
        ):
            raise UsageError("with several objectives, --metric-regex needs a group (?P<NAME>...) for each --metric")
        self.scrapers()
        self._check_ranking(limits)
        self._check_comparison(limits)
        self._check_points(limits)

    def _check_ranking(self, limits: SweepLimits) -> None:
        options = self.options
        if options.finalists and not options.seeds:
            raise UsageError("--finalists needs --seeds, which says how many seeds each finalist gets")
        if len(self.directions) > 1 and (options.finalists or options.score == "best"):
            flag = "--finalists" if options.finalists else "--score best"
            raise UsageError(f"{flag} needs a single objective: leave it out, or keep one metric")
        if options.finalists and limits.trials is None and not self.lists_points:
            raise UsageError("the finalists are chosen when the search ends: say when with --trials")
        if options.pruner_warmup and options.pruner in (None, "none"):
            raise UsageError("--pruner-warmup is for a pruner: add --pruner auto, or leave it out")

    def _check_comparison(self, limits: SweepLimits) -> None:
        options = self.options
        if options.sampler == "ablation":
            if callable(self.spaces):
                raise UsageError("an ablation needs each parameter's values: give the space as a mapping of lists")
            if options.finalists:
                raise UsageError("an ablation compares all its rows on the same seeds: leave out --finalists")
            on_grid(self.spaces)
        if not self.tasks:
            return
        if len(self.directions) > 1:
            raise UsageError("--across ranks by one objective: keep one; `hostler table --metric` shows the others")
        if options.pruner not in (None, "none") or options.finalists:
            flag = "--finalists" if options.finalists else "--pruner"
            raise UsageError(f"--across runs every point in full on every task: leave out {flag}")
        if limits.keep_best:
            raise UsageError("under --across any later trial can change which points are best: leave out --keep-best")

    def _check_points(self, limits: SweepLimits) -> None:
        if limits.trials == 0 and not self.options.from_:
            raise UsageError('--trials: "0" must be a whole number from 1 up, unless there is a --from')
        if (limits.enqueue or self.options.from_) and type(self.options.sampler).__name__ == "GridSampler":
            raise UsageError('Optuna\'s GridSampler would skip points after `enqueue` or `from_`: give sampler="grid"')
        if callable(self.spaces):
            return
        check_relations(self.spaces)
        for point in limits.enqueue:
            with naming(f"--enqueue '{brief(point)}'"):
                if named := parse_point(point).keys() & set(self.tasks.names):
                    raise UsageError(f"every point runs on all tasks: leave out {min(named)}")
                check_point(self.spaces, parse_point(point))

    def scrapers(self) -> list[MetricScraper]:
        regex = self.options.metric_regex
        if self.options.metric:
            return [MetricScraper(name, regex) for name in self.options.metric]
        return [MetricScraper(None, regex)] if regex else []

    def objects(self) -> dict[str, Any]:
        """Return the parts that JSON cannot hold."""
        parts = {"sampler": self.options.sampler, "pruner": self.options.pruner}
        found = {name: part for name, part in parts.items() if not isinstance(part, str | EarlyTerminate | None)}
        return found | ({"spaces": self.spaces} if callable(self.spaces) else {})

    def to_json(self, job: Job) -> dict[str, Any]:
        objects, pruner = self.objects(), self.options.pruner
        options = {**vars(self.options), **dict.fromkeys(objects.keys() - {"spaces"})}
        if isinstance(pruner, EarlyTerminate):
            options["pruner"] = dataclasses.asdict(pruner)
        return {
            "spaces": [] if callable(self.spaces) else spaces_to_json(self.spaces),
            "method": options,
            "directions": self.directions,
            "seeds": vars(self.seeds(job)),
            "goal": self.goal,
            "command": self.command,
            "program": self.program,
            "sets_wandb_config": self.sets_wandb_config,
            "variables": dict(self.variables),
            "has_direction": self.has_direction,
            "has_default_metric": self.has_default_metric,
            "outdated": self.outdated,
            "call": self.call,
            "objects_path": [folder for folder in sys.path if folder] if objects else None,
        }


def flags_given(job: Job) -> set[str]:
    """Return the names of the flags in a job's ARGS, with underscores."""
    return {argument[2:].partition("=")[0].replace("-", "_") for argument in job.args if argument.startswith("--")}


def stored_spec(folder: Folder) -> SweepSpec:
    data = folder.record(with_secrets=True)["search"]
    parts = {**data["method"], "spaces": spaces_from_json(data["spaces"])}
    if isinstance(parts["pruner"], dict):
        parts["pruner"] = EarlyTerminate(**parts["pruner"])
    if data["objects_path"] is not None:
        sys.path += [each for each in data["objects_path"] if each not in sys.path]
        try:
            parts |= pickle.loads((folder.path / OBJECTS_FILE).read_bytes())
        except Exception as error:
            raise UsageError(
                f"cannot load the Python objects of {folder.name}: {error}; resume it where it was started"
            ) from None
    return SweepSpec(
        parts["spaces"],
        pick(SearchOptions, parts),
        data["goal"],
        data["command"] and tuple(data["command"]),
        data["program"],
        data.get("sets_wandb_config", False),
        data.get("variables", {}),
        data.get("seeds", {}).get("first"),
        **{name: data[name] for name in ("has_direction", "has_default_metric", "outdated", "call") if name in data},
    )
