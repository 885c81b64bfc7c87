"""`hostler table`, `hostler plot` and the verdict of `hostler diff`."""

import contextlib
import csv
import io
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest

from hostler._core.views.comparison.bands import band_of, smoothed
from hostler._core.views.comparison.layout import Request
from hostler._core.views.comparison.members import find_members
from hostler._core.views.comparison.panels import drawing_of
from support import Project, require, wait_for
from views.pages import reported

ODD = r"_a%b&$c$ #{d}\e|f"
# Each seed logs at steps of its own, and the one with `ODD` fails on the large task.
AGENT = f"""
    import hostler

    def fit(env: str = "small", lr: float = 1, opt: str = "adam"):
        seed = hostler.context().seed
        assert (env, opt, seed) != ("large", {ODD!r}, 1)
        for step in range(0, 13, seed + 1):
            reward = step + seed + (lr - 1) * (10 + seed / 10)
            hostler.log(step=step, reward=reward * (100 if env == "large" else 1), val_loss=1 / lr)
    """


@pytest.fixture(scope="module")
def ablated(tmp_path_factory):
    with contextlib.closing(Project(tmp_path_factory.mktemp("ablated"))) as project:
        project.write("a.py", AGENT)
        code = f"""
            import a, hostler
            space = {{"env": ["small", "large"], "lr": [1, 2], "opt": ["adam", {ODD!r}]}}
            options = dict(sampler="ablation", across="env", seeds=3, metric="reward", score="mean:2")
            hostler.sweep(a.fit, space, name="s", **options)
            """
        project.python(project.write("sweeping.py", code))
        yield project


def csv_rows(project, *arguments):
    return list(csv.DictReader(io.StringIO(project.hostler("table", "--format=csv", *arguments).stdout)))


def drawing(project, *names, along=None, smoothing=None, **options):
    return drawing_of(find_members(project / "runs", names, id), Request(**options), along, smoothing)


def test_a_sweeps_name_alone_gives_its_table(ablated):
    heading, *rows = (" ".join(line.split()) for line in ablated.hostler("table", "s").stdout.splitlines())
    assert heading == "setting small Δ large Δ mean rank"
    assert rows[0].startswith("baseline 12.0 ± 1.2 (3) 1200 ± 124 (3) 2.50")
    assert rows[1].startswith("lr=2 22.1 ± 1.5 * (3) +10.1 ± 0.2 2210 ± 149 * (3) +1010 ± 25 1.00")
    assert rows[2].startswith(f"opt={ODD} 12.0 ± 1.2 (3)") and "(2, 1 failed)" in rows[2]
    assert "A run's score is the mean of the last 2 values of reward (higher is better)." in rows


def test_the_table_show_ls_and_the_report_agree(ablated):
    row = csv_rows(ablated, "s")[1]
    figures = [float(row[f"reward.large.{name}"]) for name in ("mean", "low", "high")]
    shown = ablated.json("show", "s")["points"][0]["tasks"]["large"]
    [group] = ablated.json("ls", "s", "--where=lr=2 and env=large", "--group-by=lr", "--columns=result")
    point = reported(ablated, "s")["parts"][1]["points"][0]
    assert figures == [shown["mean"], shown["low"], shown["high"]] == [*point["means"], *point["intervals"][0]]
    assert figures[0] == group["values"]["result"]["mean"]
    assert float(row["reward.large.difference.low"]) == shown["difference"]["low"]


def test_ls_says_when_it_averages_tasks(ablated):
    assert "add env to --group-by" in ablated.hostler("ls", "s", "--group-by=lr").stderr
    assert "tasks" not in ablated.hostler("ls", "s", "--group-by=lr,env").stderr


@pytest.mark.slow
def test_options_choose_other_rows_columns_and_scores(ablated):
    options = ("--metric=reward,val_loss", "--group-by=env", "--across=lr", "--score=last", "--where=opt=adam")
    large, small = csv_rows(ablated, "s", *options)
    assert (small["env"], float(small["reward.lr=1.mean"]), float(large["val_loss.lr=2.mean"])) == ("small", 13, 0.5)
    assert [row["reward.small.n"] for row in csv_rows(ablated, "s/000*", "--across=env", "--metric=reward")] == [
        "3",
        "2",
    ]


def test_names_stay_text_in_markdown_and_csv(ablated):
    assert r"| opt=\_a%b\&\$c\$ #{d}\\e\|f " in ablated.hostler("table", "s", "--format=markdown").stdout
    assert csv_rows(ablated, "s")[2]["opt"] == ODD


@pytest.mark.slow
@pytest.mark.release
def test_the_latex_compiles_with_the_figure_and_prints_names_as_they_are(ablated):
    require("pdflatex", "pdftotext")
    ablated.write("out/table.tex", ablated.hostler("table", "s", "--format=latex").stdout)
    ablated.hostler("plot", "s", "-o", "out/figure.pdf")
    start = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\tiny"
    ablated.write("out/paper.tex", start + r"\input{table}\par\includegraphics[width=10cm]{figure}\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=ablated / "out", check=True, stdin=subprocess.DEVNULL)
    text = subprocess.check_output(["pdftotext", "-layout", ablated / "out/paper.pdf", "-"], text=True)
    assert text.count("a%b&$c$ #{d}\\e|f") == 3  # In the table, the legend and the note on the failed run.
    assert b"/Type3" not in (ablated / "out/figure.pdf").read_bytes()


def test_a_figure_has_a_panel_for_each_task_and_its_labels_stay_text(ablated):
    assert ablated.hostler("plot", "s", "-o", "f.svg").stdout == "f.svg\n"
    texts = ["".join(each.itertext()) for each in ElementTree.parse(ablated / "f.svg").iterfind(".//{*}text")]
    assert {"small", "large", "reward", "baseline (n=3)", f"opt={ODD} (n=2 to 3)"} <= set(texts)
    assert "on large: 1 failed" in " ".join(texts)


def test_along_a_parameter_the_legend_counts_the_runs_of_one_mean(ablated):
    ablated.hostler("plot", "s", "--x=lr", "-o", "lr.svg")
    assert "opt=adam (n=3)" in (ablated / "lr.svg").read_text()


def test_curves_with_other_steps_are_averaged_and_a_parameter_can_be_the_axis(ablated):
    band = drawing(ablated, "s", smoothing=0).panels[0][0].series[0].band
    assert (band.mean, band.high - band.mean) == (pytest.approx(np.arange(1, 14)), pytest.approx([2.4841] * 13, 1e-4))
    scored = drawing(ablated, "s").panels[0][0].series[0].band
    assert scored.mean[-1] == pytest.approx(12)  # It ends at the table's figure.
    by_rate = drawing(ablated, "s", along="lr").panels[0][0].series[0].band
    assert (list(by_rate.x), list(by_rate.mean)) == ([1, 2], pytest.approx([12, 22.1]))


def test_a_mean_ends_with_its_shortest_curve_and_a_nan_spoils_no_other_value():
    band = band_of([(np.array([0.0, 2]), np.array([0.0, 2])), (np.array([1.0, 5]), np.array([3.0, 7]))])
    assert (list(band.x), list(band.mean)) == ([1, 2], [2, 3])
    assert smoothed(np.array([1, np.nan, 3, 5]), "mean:2") == pytest.approx([1, np.nan, 2, 4], nan_ok=True)


@pytest.mark.slow
def test_trials_that_have_not_run_are_counted(project):
    project.write(
        "w.py",
        "import hostler, time\ndef fit(x: int):\n    time.sleep(60 * (x > 1))\n    return hostler.context().seed",
    )
    sweep = project.start("sweep", "--name=s", "--seeds=2", "w.py:fit", "x=1,2,3")
    wait_for(lambda: len(project.events("s", "trial-started")) == 3)
    project.hostler("stop", "s")
    sweep.wait()
    counts = [[int(row[f"result.{name}"]) for name in ("n", "unfinished", "missing")] for row in csv_rows(project, "s")]
    assert counts == [[2, 0, 0], [0, 1, 1], [0, 0, 2]]


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (("table", "s", "--metric=rewrad"), "did you mean reward?"),
        (("table", "s", "--where=lr>9"), "matches --where"),
        (("table", "s", "--group-by=env", "--across=env"), "keep one"),
        (("plot", "s", "--metric=reward,seconds", "-o", "f.png"), "no curve of seconds"),
        (("plot", "s"), "-o figure.pdf"),
        (("plot", "s", "-o", "a.py"), ".pdf, .svg or .png"),
        (("plot", "s", "-o", "f.png", "--smooth=1.5"), "such as 0.9"),
    ],
)
def test_bad_usage_names_its_fix(ablated, words, error):
    assert error in ablated.refuses(*words)


def test_diff_judges_an_edit_beside_its_lines(project):
    for name, gain in (("a", "0"), ("b", "1 + seed / 10"), ("c", "(2, -1, 1)[seed]"), ("d", "1 / (seed - 1)")):
        code = f"import hostler\nseed = hostler.context().seed\nhostler.log(accuracy=10 * seed + ({gain}))\n"
        project.write("t.py", code)
        project.hostler("sweep", f"--name={name}", "--seeds=3", "--metric=accuracy", "t.py")
    assert [project.json("diff", *pair)["verdict"] for pair in ("ab", "ba")] == ["better", "worse"]
    assert "verdict: better. b is better than a" in project.hostler("diff", "a", "b").stdout
    assert "They tie on every seed." in project.hostler("diff", "a", "a").stdout
    text = project.hostler("diff", "a", "c").stdout
    assert "+hostler.log(accuracy=10 * seed + ((2, -1, 1)[seed]))" in text
    assert "verdict: unclear" in text and "about 43 seeds would tell" in text
    assert "d has 1 failed" in project.hostler("diff", "a", "d").stdout
    assert "verdict" not in project.json("diff", "a/0000", "b/0000")
    assert [row["sweep"] for row in csv_rows(project, "a", "b")] == ["a", "b"]


def test_a_narrow_interval_far_from_zero_keeps_its_width_and_a_returned_value_its_cell(project):
    code = """
        import hostler

        def fit(gain: float, fails: int):
            seed = hostler.context().seed
            assert not (fails and seed)
            hostler.log(reward=seed + gain * (85 + seed / 1000))
            return {"test": 7.0}
        """
    project.write("t.py", code)
    options = ("--sampler=ablation", "--seeds=3", "--metric=reward", "--score=mean:2")
    project.hostler("sweep", "--name=s", *options, "t.py:fit", "gain=0,1", "fails=0,1")
    text = project.hostler("show", "s").stdout
    assert "+85.001 (+84.9985 to +85.0035)" in text and "between 84.9985 and 85.0035" in text
    assert "Δ is the difference of the means" in project.hostler("table", "s").stdout
    assert [row["test.mean"] for row in csv_rows(project, "s", "--metric=test")] == ["7.0"] * 3


def test_notes_name_averaged_runs_with_other_code_or_the_same_seed(project):
    for name, seed, gain in (("a", 0, 0), ("b", 1, 0), ("c", 1, 10)):
        project.write("t.py", f"import hostler\nhostler.log(reward=hostler.context().seed + {gain})\n")
        project.hostler("run", f"--name={name}", f"--seed={seed}", "t.py")
    assert " and b " not in project.hostler("table", "a", "b").stdout
    text = project.hostler("table", "a", "b", "c").stdout
    assert "a and c are averaged, but differ in t.py." in text and "b and c have the same seed" in text


@pytest.mark.slow
def test_a_note_names_a_trial_that_its_time_limit_cut_short(project):
    project.write("t.py", "import hostler, time\nhostler.log(loss=1)\ntime.sleep(60)\n")
    project.hostler("sweep", "--name=s", "--seeds=1", "--metric=loss", "--trial-time-limit=3s", "t.py")
    assert (
        "Stopped early, and counted with what had been logged by then: s/0000." in project.hostler("table", "s").stdout
    )


def test_a_sweep_whose_trials_all_failed_says_so_and_names_an_error_without_a_message(project):
    project.write("t.py", "import sys\nassert not sys.argv[1]")
    swept = project.hostler("sweep", "--name=s", "--metric=loss", "t.py", "x=1,2", status=1).stderr
    assert "x=1  AssertionError  [" in swept
    said = project.hostler("table", "s", status=2).stderr
    assert said.startswith("error: these runs have all failed, with no metric; `hostler show s/0000`")
