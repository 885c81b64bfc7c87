"""What a comparison has for rows, tasks and metrics: as they were given, or else as its sweeps suggest."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hostler._core.errors import UsageError, did_you_mean, naming
from hostler._core.job.text import brief, some_of
from hostler._core.job.values import as_text
from hostler._core.sweep.directions import is_cost, is_score
from hostler._core.sweep.scores import describe_score, is_mean
from hostler._core.views.comparison.members import Member, Source, key_name
from hostler._core.views.table.groups import counts_in_means, grouped, identity, kept_apart
from hostler._core.views.table.printing import differing_params, main_metrics
from hostler._core.views.table.query import filtered, ordered
from hostler._core.views.table.rows import OUTDATED, Keys, Row

_SEED = re.compile(r"(^|[._])seed$", re.IGNORECASE)
_OWN_PLACE = re.compile(
    r"(^|[._])(name|(out(put)?|save|log(ging)?|ckpt|checkpoint|run|exp|work)(_?(dir|name|path|id|folder|file))?)$"
)
_SWEEP = "params.sweep"


@dataclass(frozen=True)
class Request:
    """The options of `table` and `plot` that choose what is compared."""

    metric: Sequence[str] = ()
    group_by: Sequence[str] = ()
    across: str | None = None
    score: str | None = None
    where: Sequence[str] = ()


@dataclass(frozen=True)
class Metric:
    """A metric, how its values are scored, and the direction in which it is better, if that is known."""

    name: str
    score: str
    direction: str | None
    title: str

    @property
    def is_of_run(self) -> bool:
        """Whether it is the result or the duration, of which a run has one value."""
        return bool(re.fullmatch(r"result( \d+)?|seconds", self.name))

    def describe(self) -> str:
        text = f"the {self.name}" if self.is_of_run else describe_score(self.score, self.title)
        return text + {"maximize": " (higher is better)", "minimize": " (lower is better)", None: ""}[self.direction]


@dataclass
class Setting:
    """The runs of one row of the table, by task."""

    values: Mapping[str, Any]  # By full key.
    by_task: list[list[Member]]
    label: str = ""

    @property
    def members(self) -> list[Member]:
        return [member for own in self.by_task for member in own]

    @property
    def is_outdated(self) -> bool:
        return self.values.get(f"params.{OUTDATED}") is not None


@dataclass
class Layout:
    """The settings, tasks and metrics of a comparison. Without tasks, there is one whose name is empty."""

    members: list[Member]
    keys: Keys
    group_by: list[str]
    across: str | None
    tasks: list[str]
    settings: list[Setting]
    metrics: list[Metric]
    baseline: Setting | None
    counts_all: bool  # The user has chosen the runs by their status.
    notes: list[str] = field(default_factory=list)

    def counts(self, member: Member) -> bool:
        return bool(member.row.path) if self.counts_all else counts_in_means(member.row)


def lay_out(members: Sequence[Member], request: Request, apart_from: str | None = None) -> Layout:
    """Return the layout. A parameter that goes along a plot's x axis is `apart_from` the settings, if it is one."""
    _mark_origins(members)
    with naming("--where"):
        table = filtered([member.row for member in members], request.where)
    keys, chosen, notes = table.keys, set(map(id, table.rows)), []
    members = [member for member in members if id(member.row) in chosen]
    if not members:
        raise UsageError(f"none of the {table.total:,} runs matches --where" if table.total else "there are no runs")
    if finals := {member.source for member in members if member.is_finalist}:
        members = [member for member in members if member.is_finalist or member.source not in finals]
        notes.append("Only the finalists are shown, without the seed that chose them.")
    sources = list(dict.fromkeys(member.source for member in members if member.source))
    with naming("--across"):
        across = keys.full(request.across) if request.across else _default_across(sources)
    with naming("--group-by"):
        by = list(map(keys.full, request.group_by)) or _default_group_by(members, across)
    if request.group_by and across in by:
        if request.across:
            raise UsageError(f"{request.across} is in both --group-by and --across: keep one")
        across = None
    rows = [member.row for member in members]
    by = [key for key in dict.fromkeys([*by, *kept_apart(rows)]) if key != apart_from]
    tasks, settings = _settings(members, by, across, is_sorted=not sources or bool(request.group_by))
    baseline = _baseline(settings, sources)
    _label(settings, baseline, keys)
    counts_all = "status" in (*by, *table.filtered_by)
    metrics = _metrics(members, sources, request)
    layout = Layout(members, keys, by, across, tasks, settings, metrics, baseline, counts_all, notes)
    if mixed := _mixed(layout, apart_from):
        notes.append(
            f"Runs that differ in {some_of(mixed)} are averaged, so the intervals are not those of seeds alone."
        )
    notes += _cautions(layout, apart_from, is_mixed=bool(mixed))
    return layout


def _cautions(layout: Layout, apart_from: str | None, is_mixed: bool) -> list[str]:
    """Return a note for each reason why the runs of a mean are not just so many seeds of one program."""
    counted = [[each for each in own if layout.counts(each)] for setting in layout.settings for own in setting.by_task]
    cells = []
    for own in counted:
        member_of = {id(member.row): member for member in own}
        groups = grouped([member.row for member in own], [apart_from] if apart_from else [])
        cells += [[member_of[id(row)] for row in group.rows] for group in groups]
    notes = []
    if cut := [each.row.name for own in cells for each in own if each.row.status == "stopped"]:
        notes.append(f"Stopped early, and counted with what had been logged by then: {some_of(cut)}.")
    plain = ([each for each in own if each.row.kind != "trial"] for own in cells)
    for first, other in ((own[0], each) for own in plain for each in own[1:]):
        if files := first.code_changes(other):
            notes.append(f"{first.row.name} and {other.row.name} are averaged, but differ in {some_of(files)}.")
            break
    seeded = ([each for each in own if each.seed is not None] for own in cells)
    twins = (pair for own in seeded for pair in _with_same_seed(own))
    if not is_mixed and (names := next(twins, None)):
        notes.append(f"{' and '.join(names)} have the same seed and both count, so the interval may be too narrow.")
    return notes


def _with_same_seed(members: Sequence[Member]) -> Iterator[tuple[str, str]]:
    first: dict[Any, Member] = {}
    for member in members:
        if (other := first.setdefault(member.seed, member)) is not member:
            yield other.row.name, member.row.name


def _mark_origins(members: Sequence[Member]) -> None:
    """Let `sweep` and `target` be keys, where they tell runs apart."""
    sweeps = [member.source.name if member.source else None for member in members]
    targets = [member.row.target for member in members]
    for name, values in (("sweep", sweeps), ("target", targets)):
        has_several = len(set(values) if name == "sweep" else set(values) - {None}) > 1
        if has_several and not any(name in member.row.params for member in members):
            for member, value in zip(members, values, strict=True):
                member.row.params = member.row.params | ({} if value is None else {name: value})


def _default_across(sources: Sequence[Source]) -> str | None:
    names = {key_name(source.state.tasks.name) for source in sources if source.state.tasks}
    if len(names) > 1:
        raise UsageError(f"these sweeps have their tasks in {' and '.join(sorted(names))}: name one")
    return f"params.{names.pop()}" if names else None


def _default_group_by(members: Sequence[Member], across: str | None) -> list[str]:
    """Return all that the runs were told to differ in, but for their seeds and their tasks."""
    rows = [member.row for member in members]
    started = [row for row in rows if row.status == "succeeded"] or rows
    swept = list(dict.fromkeys(f"params.{name}" for member in members for name in member.swept))
    own = [member.row for member in members if member.source and member.row.status == "succeeded"]
    by = [key for key in swept if not _is_decided_by(rows, key, [])]
    if len({member.source for member in members}) > 1 or not members[0].source:
        # Within one sweep, what varies without being swept follows from what is.
        differing = differing_params(started) if len(started) > 1 else []
        by += [key for key in differing if key not in (*by, _SWEEP) and _is_decided_by(own, key, [_SWEEP])]
    by = [key for key in by if not (key == across or _SEED.search(key))]
    by = [key for key in by if key in swept or not _is_own_place(started, key)]
    if across:  # Such as a number of steps that is paired with each task.
        by = [key for key in by if not _is_decided_by(rows if key in swept else started, key, [across])]
    # Two sweeps of one point differ in something, such as their code, or they would not be compared.
    is_mixed = not _is_decided_by(rows, _SWEEP, [*by, *kept_apart(rows), *([across] if across else [])])
    return [_SWEEP, *by] if is_mixed else by


def _is_decided_by(rows: Iterable[Row], key: str, others: Sequence[str]) -> bool:
    """Tell whether rows that agree in the other keys also agree in this one."""
    return all(len({identity(row.value(key)) for row in group.rows}) == 1 for group in grouped(list(rows), others))


def _is_own_place(rows: Sequence[Row], key: str) -> bool:
    """Tell whether a parameter only names each run, or says where it writes."""
    return bool(_OWN_PLACE.search(key)) and len({identity(row.value(key)) for row in rows}) == len(rows) > 1


def _settings(
    members: Sequence[Member], by: Sequence[str], across: str | None, is_sorted: bool
) -> tuple[list[str], list[Setting]]:
    rows, member_of = [member.row for member in members], {id(member.row): member for member in members}
    groups, tasks = grouped(rows, by), grouped(rows, [across] if across else [])
    if is_sorted:
        groups = ordered(groups, [(key, False) for key in by], lambda group, key: group.shared[key], None)
    ids = [set(map(id, task.rows)) for task in tasks]
    settings = [
        Setting(group.shared, [[member_of[id(row)] for row in group.rows if id(row) in own] for own in ids])
        for group in groups
    ]
    settings.sort(key=lambda setting: setting.is_outdated)
    return _task_titles(across, [task.shared[across] for task in tasks]) if across else [""], settings


def _task_titles(key: str, values: Sequence[Any]) -> list[str]:
    """A bare number would say nothing in a heading, so it gets its parameter's name."""
    name = "" if all(isinstance(value, str) for value in values) else f"{key.removeprefix('params.')}="
    return [name + text for text in value_texts(values)]


def value_texts(values: Sequence[Any]) -> list[str]:
    """Return each value as short text, or in full if two would then look alike."""
    short = ["none" if value is None else brief(value) for value in values]
    return short if len(set(short)) == len(set(map(identity, values))) else list(map(as_text, values))


def _baseline(settings: Sequence[Setting], sources: Sequence[Source]) -> Setting | None:
    """Return the setting that has just the baseline's trials, if these are all of one ablation."""
    if len(sources) != 1 or (params := sources[0].state.baseline) is None:
        return None
    tasks, entries = sources[0].state.tasks, sources[0].state.entries.values()
    texts: dict[str, str] = next(
        (each.record["texts"] for each in entries if tasks.without_task(each.record)["params"] == params), {}
    )
    wanted = {name: identity(value) for name, value in sources[0].swept({"params": params, "texts": texts}).items()}
    task_names = set(map(key_name, tasks.names))

    def is_baseline(member: Member) -> bool:
        own = {name: identity(value) for name, value in member.swept.items() if name not in task_names}
        return own == {name: value for name, value in wanted.items() if name not in task_names}

    found = [each for each in settings if not each.is_outdated and any(map(is_baseline, each.members))]
    is_alone = len(found) == 1 and all(map(is_baseline, found[0].members))
    return found[0] if is_alone else None


def _label(settings: Sequence[Setting], baseline: Setting | None, keys: Keys) -> None:
    """Name each setting by its values; in an ablation, by those that are not the baseline's."""
    texts = {key: value_texts([each.values[key] for each in settings]) for key in settings[0].values}
    for place, setting in enumerate(settings):
        parts = []
        for key, value in setting.values.items():
            if value is None and not any(key.removeprefix("params.") in each.swept for each in setting.members):
                continue  # It does not apply.
            if key in (_SWEEP, "name", f"params.{OUTDATED}"):
                parts.append(f"({value})" if key.endswith(OUTDATED) else texts[key][place])
            elif baseline is None or identity(value) != identity(baseline.values[key]):
                parts.append(f"{keys.short(key)}={texts[key][place]}")
        is_as_baseline = baseline and (setting is baseline or (setting.is_outdated and len(parts) == 1))
        setting.label = " ".join(["baseline", *parts] if is_as_baseline else parts) or _plain_label(setting)


def _plain_label(setting: Setting) -> str:
    names = {each.source.name if each.source else each.row.name for each in setting.members}
    return names.pop() if len(names) == 1 else "the rest" if setting.values else "all runs"


def _mixed(layout: Layout, apart_from: str | None) -> list[str]:
    """Return the parameters that were chosen, and that differ within a cell."""
    by = [*layout.group_by, *filter(None, [layout.across, apart_from])]
    rows = [member.row for member in layout.members]
    keys = _default_group_by(layout.members, None)
    return [layout.keys.short(key) for key in keys if not _is_decided_by(filter(counts_in_means, rows), key, by)]


def _metrics(members: Sequence[Member], sources: Sequence[Source], request: Request) -> list[Metric]:
    scored = list(dict.fromkeys(name for member in members for name in member.objectives))
    with naming("--metric"):
        names = [_metric_name(name, members, scored) for name in request.metric]
    names = names or scored or _main_metric(members)
    metrics = []
    for name in dict.fromkeys(names):
        own = [source for source in sources if name in source.objectives and name in scored]
        directions = {source.directions[source.objectives.index(name)] for source in own}
        if not own:
            directions = {"maximize"} if is_score(name) else {"minimize"} if is_cost(name) else set()
        if name == "result":  # Each sweep's is its own objective, which may go the other way.
            directions |= {source.directions[0] for source in sources if len(source.directions) == 1}
        direction = directions.pop() if len(directions) == 1 else None
        scores = {source.score if own or is_mean(source.score) else "last" for source in own or sources} or {"last"}
        if len(scores) > 1 and not request.score:
            raise UsageError(f"these sweeps score {name} by {' and '.join(sorted(scores))}: choose with --score")
        score = request.score or scores.pop()
        if score == "best" and direction is None:
            raise UsageError(f"--score best: nothing says whether higher or lower {name} is better; use last or mean:N")
        metrics.append(Metric(name, score, direction, next((each.titles.get(name) for each in own), None) or name))
    return metrics


def _metric_name(given: str, members: Sequence[Member], objectives: Sequence[str]) -> str:
    name, known = given.removeprefix("metrics."), [*objectives, "result", "seconds"]
    if name not in known and not any(name in member.row.metrics for member in members):
        for member in members:
            member.add_returned_values()
    known = list(dict.fromkeys([*known, *(each for member in members for each in member.row.metrics)]))
    if name not in known:
        raise UsageError(
            f'no run here has "{brief(name)}"{did_you_mean(name, known) or f"; they have {some_of(known)}"}'
        )
    return objectives[0] if name == "result" and len(objectives) == 1 else name


def _main_metric(members: Sequence[Member]) -> list[str]:
    rows = [member.row for member in members]
    if sum(type(row.result) in (int, float) for row in rows) > sum(map(counts_in_means, rows)) / 2:
        return ["result"]
    for member in members:
        member.add_returned_values()
    if not (found := main_metrics(rows)):
        if rows and all(row.status == "failed" for row in rows):
            raise UsageError(f"these runs have all failed, with no metric; `hostler show {rows[0].name}` says why")
        raise UsageError(
            "these runs have no metric or result yet; one that is only printed needs --metric when it runs"
        )
    return [found[0].removeprefix("metrics.")]
