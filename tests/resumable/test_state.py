from pathlib import Path


def test_a_restored_graph_goes_on_as_the_original(project):
    project.python(Path(__file__).parent / "programs/round_trips.py", 60)
