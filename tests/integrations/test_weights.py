"""A training that ends with weights that are not finite has failed, whatever it logs."""

import pytest

LOOP = """
    import math, torch, hostler
    def train(rate, steps=3, mask=0.0):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD([*model.parameters(), torch.nn.Parameter(torch.tensor([mask]))], 0.1)
        for _ in range(steps):
            (model(torch.ones(1)) * rate).backward()
            optimizer.step()
        return model
    def fit(how: str):
        if how == "ruined":
            train(math.nan)
        elif how == "endless":
            train(math.nan, 10**9)
        elif how == "masked":
            train(1.0, mask=-math.inf)
        elif how == "tried-first":
            kept = train(math.nan), train(1.0)
        elif how == "restored":
            model = torch.nn.Linear(1, 1)
            optimizer, best = torch.optim.SGD(model.parameters(), 0.1), torch.nn.Linear(1, 1).state_dict()
            (model(torch.ones(1)) * math.nan).backward()
            optimizer.step()
            model.load_state_dict(best)
        elif how == "child":
            torch.multiprocessing.start_processes(lambda _: train(math.nan), start_method="fork")
        return 0.0
"""


def test_only_what_the_last_training_leaves_counts(project):
    project.write("t.py", LOOP)
    summary = project.json(
        "sweep", "--restarts=1", "--name=s", "t.py:fit", "how=masked,ruined,endless,tried-first,restored,child"
    )
    failed = [trial["params"]["how"] for trial in summary["trials"] if trial["status"] == "failed"]
    assert failed == ["ruined", "endless", "child"]
    ruined = project.json("show", "s/0001")
    assert ruined["restarts"] == 0
    assert "2 of its 3 weight tensors are NaN or infinite, by step 3" in ruined["error"]["message"]
    assert "3 of 6 trials failed" in project.hostler("wait", "s").stderr


@pytest.mark.slow
@pytest.mark.release_with("tensorflow", "torch")
@pytest.mark.parametrize("backend", ["jax", "tensorflow", "torch"])
def test_so_it_is_with_keras(project, backend):
    code = """
        import keras, numpy
        def fit(x: str):
            model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
            model.compile("sgd", "mse")
            model.fit(numpy.full((4, 1), float(x)), numpy.ones((4, 1)), verbose=0)
            return 0.0
    """
    project.write("t.py", code)
    summary = project.json("sweep", "t.py:fit", "x=1,nan", env={"KERAS_BACKEND": backend})
    assert [trial["status"] for trial in summary["trials"]] == ["succeeded", "failed"]


def test_a_run_that_goes_on_for_long_with_such_weights_has_failed(project):
    project.write("t.py", LOOP + "    train(math.nan, 400)\n")
    assert "NaN or infinite" in project.json("run", "t.py", status=1)["error"]["message"]
