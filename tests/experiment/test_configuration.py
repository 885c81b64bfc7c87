"""What an action inherits of the fields and options that the model was trained with."""

import dataclasses
import enum
import json
from pathlib import Path

import pytest

from experiment.remote import configure
from hostler._core.errors import UsageError
from hostler._core.experiment.experiment import Experiment


class Shape(enum.Enum):
    WIDE = 1
    DEEP = 2


@dataclasses.dataclass
class Optim:
    lr: float = 0.1
    betas: tuple[float, float] = (0.9, 0.99)


class Rich(Experiment):
    scale: float = 1.0
    data: Path = Path("data")
    shape: Shape = Shape.WIDE
    limit: float | None = 5.0
    optim: Optim = dataclasses.field(default_factory=Optim)
    average: Optim | None = None
    transform: object = None

    def __post_init__(self):
        self.scale *= 2


class Edited(Rich):
    scale = 7.0


def record(cls, fields=(), **settings):
    return json.loads(json.dumps(configure(cls, fields, **settings).record()))


def inherit(trained, cls=Rich, fields=(), defaults=False, **settings):
    return configure(cls, fields, **settings).inheriting(trained, defaults=defaults)


def test_fields_of_every_kind_come_back_through_any_number_of_runs():
    given = {"scale": 3, "data": "other", "shape": "deep", "limit": None, "optim.betas": "0.5,0.6", "average.lr": 2}
    second = inherit(record(Rich, given), defaults=True)
    third = inherit(second.record())
    assert vars(second.build()[0]) == vars(third.build()[0]) == vars(configure(Rich, given).build()[0])
    assert third.build()[0].scale == 6


def test_what_is_given_wins():
    trained = record(Rich, {"scale": 3, "optim.lr": 2, "optim.betas": (0, 0), "average.lr": 2})
    experiment, _ = inherit(trained, fields={"scale": 1, "optim.lr": 0.1, "average": None}).build()
    assert (experiment.scale, experiment.optim, experiment.average) == (2, Optim(0.1, (0, 0)), None)
    assert inherit(trained, fields={"optim": Optim()}).build()[0].optim == Optim()


def test_an_edited_default_is_for_training_and_not_for_the_weights_that_exist():
    trained = record(Rich)
    assert inherit(trained, Edited).build()[0].scale == 14
    assert inherit(trained, Edited, defaults=True).build()[0].scale == 2


def test_the_batch_size_is_inherited_however_it_was_given_and_limits_are_not():
    for trained in (record(Rich, {"batch_size": 8}), record(Rich, batch_size=8, max_steps=3)):
        experiment, settings = inherit(trained).build()
        assert (experiment.batch_size, settings.max_steps) == (8, None)
        assert inherit(trained, fields={"batch_size": 4}).build()[0].batch_size == 4
        assert inherit(trained, batch_size=2).build()[0].batch_size == 2


def test_what_cannot_be_inherited_is_named():
    trained = record(Rich, {"transform": abs})
    [note] = inherit(trained).notes(trained)
    assert "an object as transform" in note
    assert inherit(trained, fields={"transform": abs}).notes(trained) == []
    with pytest.raises(UsageError, match=r"--shape.*is the training's"):
        inherit({**trained, "given": {"shape": "ROUND", "removed": 1}})


def test_the_options_of_a_step_are_inherited_until_they_are_turned_off():
    trained = record(Rich, accumulate_steps=4, mixed_precision="bfloat16", clip_grad_norm=1.0)
    _, settings = inherit(trained, clip_grad_norm=0.0).build()
    assert (settings.accumulate_steps, settings.mixed_precision, settings.clip_grad_norm) == (4, "bfloat16", 0)


def test_an_option_is_refused_where_a_field_of_its_name_would_do_the_work_again():
    class Own(Experiment):
        accumulate_steps: int = 4
        mixed_precision: bool = True

    experiment, settings = configure(Own).build()
    assert (experiment.accumulate_steps, settings.accumulate_steps, settings.mixed_precision) == (4, None, None)
    for option in ({"accumulate_steps": 2}, {"mixed_precision": "off"}):
        with pytest.raises(UsageError, match="both Hostler's option and a field of Own"):
            configure(Own, **option).build()
