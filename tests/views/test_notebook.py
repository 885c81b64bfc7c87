"""Runs and sweeps that show themselves, and the example notebook in a real kernel."""

import json
import shutil

import pytest

from clusters.base import LocalCluster
from support import REPOSITORY


def test_names_and_values_stay_text(project):
    code = """
        import hostler

        def fit(label):
            for step in range(3):
                hostler.log({label: step})
            return 1

        print(hostler.run(fit, {"label": "<img src=x>"})._repr_html_())
        print(hostler.sweep(fit, {"label": ["<img src=x>", "b"]})._repr_html_())
        """
    run, sweep = project.python(project.write("caller.py", code)).stdout.splitlines()
    for page in (run, sweep):
        assert ("<img" in page, "&lt;img src=x&gt;" in page, "<polyline" in page) == (False, True, True)


@pytest.mark.slow
@pytest.mark.release
def test_the_example_runs_in_a_kernel_and_from_a_shell(project, request):
    request.addfinalizer((offline := LocalCluster()).close)
    offline.attach(project)
    shutil.copy(REPOSITORY / "examples/notebook.ipynb", project.path)
    homes = {"JUPYTER_DATA_DIR": str(project / ".jupyter"), "IPYTHONDIR": str(project / ".ipython")}
    project.hostler("--output=done", "notebook.ipynb", program="jupyter-execute", env=homes)
    outputs = [
        each for cell in json.loads((project / "done.ipynb").read_text())["cells"] for each in cell.get("outputs", [])
    ]
    run, sweep, accuracy = (each["data"] for each in outputs if each["output_type"] == "execute_result")
    assert all(word in "".join(run["text/html"]) for word in ("succeeded", "lr=0.003", "val_loss", "<polyline"))
    assert all(word in "".join(sweep["text/html"]) for word in ("activation", "pruned", "<polyline"))
    assert float("".join(accuracy["text/plain"])) > 0.9
    assert (project / "".join(outputs[-1]["text"]).strip()).stat().st_size > 10**6
    assert project.json("run", "notebook.ipynb:fit", "--lr", "0.01")["metrics"]["accuracy"] > 0.9
