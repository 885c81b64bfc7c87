"""The addresses here are only computed with."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler._core.errors import UsageError
from hostler._core.job.tpu import parse_rule, read_route
from hostler.tpu import reroute

MAPPED = {
    "10.48.7.2:8470": "gw:48007",
    "10.49.255.2:8470": "gw:49255",
    "10.48.0.2:8470": "gw:48000",
    "10.2.0.18:8470": "gw:2018",
    "grpc://10.65.0.255:8470": "grpc://gw:65255",
}
UNCHANGED = [
    *("10.1.0.2:8470", "10.66.0.2:8470", "10.5.1.2:8470", "192.168.0.2:8470"),
    *("10.2.0.18:8471", "10.2.0.18:84701", "10.2.0.18", "tpu-a:8470", "local", ""),
    *("10.2.0.999:8470", "10.48.7.999:8470", "110.2.0.18:8470", "10.2.0.18:8470\n", "10.2.0.018:8470"),
]
POD = [f"w{index}" for index in range(8)]
SITE = """
    workers = 2
    tpu-host = "site"
    tpu-rules = ["172.16.0.1:8470 -> error", "172.16.0-3.*:8470 -> 20000 + C*256 + D"]
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("address", [*MAPPED, *UNCHANGED])
def test_an_address_goes_to_its_port_on_the_gateway(address, monkeypatch):
    assert reroute(address, "gw") == MAPPED.get(address, address)
    assert reroute(address) == address
    monkeypatch.setenv("TPU_HOST", "gw")
    assert reroute(address) == MAPPED.get(address, address)
    assert [reroute(address, off) for off in (None, False, "")] == [address] * 3


@pytest.mark.parametrize("address", ["10.48.7.3:8470", "10.49.0.5:8470"])
def test_in_two_networks_the_last_octet_must_be_2(address):
    with pytest.raises(ValueError, match=address):
        reroute(address, "gw")
    assert reroute(address, None) == address


@given(st.integers(0, 70), st.sampled_from([0, 1, 255, 256]), st.sampled_from([0, 2, 3, 255, 256]))
def test_the_rules_agree_with_plain_arithmetic(b, c, d):
    address = f"10.{b}.{c}.{d}:8470"
    if max(c, d) > 255:
        assert reroute(address, "gw") == address
    elif b in (48, 49) and d != 2:
        with pytest.raises(ValueError, match=address):
            reroute(address, "gw")
    elif b in (48, 49):
        assert reroute(address, "gw") == f"gw:{b * 1000 + c}"
    else:
        assert reroute(address, "gw") == (f"gw:{b * 1000 + d}" if 2 <= b <= 65 and c == 0 else address)


def test_a_gateway_is_a_bare_name_or_address():
    assert reroute("10.2.0.18:8470", "::1") == reroute("10.2.0.18:8470", "[::1]") == "[::1]:2018"
    for host in ("gw:22", "grpc://gw", "two words", True):
        with pytest.raises(UsageError, match=r"^host: "):
            reroute("10.2.0.18:8470", host)


@pytest.mark.parametrize(
    ("formula", "weights"),
    [("9000", (0, 0, 0, 0, 9000)), ("1000 * b+D - 2", (0, 1000, 0, 1, -2)), ("-A + C*2 + C", (-1, 0, 3, 0, 0))],
)
def test_a_rule_is_a_sum(formula, weights):
    assert parse_rule(f" *.*.*.*:1->{formula}").weights == weights


@pytest.mark.parametrize(
    "rule",
    [
        *("10.*.*:8470 -> 1", "10.*.*.* -> 1", "10.9-2.*.*:8470 -> 1", "10.256.*.*:8470 -> 1", "10.*.*.*:0 -> 1"),
        *(f"10.*.*.*:8470 -> {formula}" for formula in ("", "B*C", "1 +", "E", "2**9", "1 + + 2", "exit()")),
    ],
)
def test_a_bad_rule_is_named(rule):
    with pytest.raises(UsageError) as raised:
        parse_rule(rule)
    assert rule in str(raised.value)


@pytest.mark.parametrize(
    ("count", "offset", "workers"),
    [
        (None, None, "01234567"),
        ("0", None, "01234567"),
        ("4", None, "0123"),
        ("4", "3", "0456"),
        ("4", "4", "0567"),
        ("1", "5", "0"),
        (None, "2", "034567"),
    ],
)
def test_a_slice_keeps_worker_0(count, offset, workers, monkeypatch):
    for variable, value in (("TPU_NODE_COUNT", count), ("TPU_NODE_OFFSET", offset)):
        if value:
            monkeypatch.setenv(variable, value)
    assert read_route().take_slice(POD) == [f"w{index}" for index in workers]
    assert read_route(None, 2, 0).take_slice(POD) == ["w0", "w1"]


@pytest.mark.parametrize(("count", "offset"), [(4, 6), (4, 5), (9, 0), (0, 8)])
def test_a_slice_must_fit_the_pod(count, offset):
    with pytest.raises(ValueError, match="the pod is too small"):
        read_route(None, count, offset).take_slice(POD)


@pytest.mark.parametrize("variable", ["TPU_NODE_COUNT", "TPU_NODE_OFFSET"])
@pytest.mark.parametrize("value", ["four", "-1"])
def test_a_bad_slice_variable_is_named(variable, value, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=variable):
        read_route()


def test_the_command_reroutes_with_options_anywhere(project):
    addresses, expected = [*MAPPED, "local"], [*MAPPED.values(), "local"]
    for words in (["--tpu-host", "gw", "tpu", "reroute"], ["tpu", "--tpu_host=gw", "reroute"]):
        assert project.hostler(*words, *addresses).stdout.splitlines() == expected
    assert project.hostler("tpu", "reroute", *addresses, "--tpu-host", "gw").stdout.splitlines() == expected
    plain = project.hostler("tpu", "reroute", *addresses)
    assert plain.stdout.splitlines() == addresses
    assert "no gateway" in plain.stderr


def test_the_commands_explain_themselves(project):
    assert "10.48.7.3:8470" in project.refuses("tpu", "reroute", "10.48.7.3:8470", env={"TPU_HOST": "gw"})
    assert "TPU_HOST" in project.refuses("tpu", "reroute", "x", env={"TPU_HOST": "gw:22"})
    assert "TPU_NODE_COUNT" in project.refuses("tpu", "shell", env={"TPU_NODE_COUNT": "four"})
    assert "the port 76000" in project.refuses(
        "tpu", "reroute", "--tpu-host=gw", "--tpu-rules=*.*.*.*:1 -> D*1000", "1.1.1.76:1"
    )
    assert "did you mean shell?" in project.refuses("tpu", "shel")
    assert "reroute|exec|shell" in project.refuses("tpu")
    assert "no file a.py" in project.refuses("tpu", "exec", "a.py")
    for name in ("reroute", "exec", "shell"):
        assert project.hostler("tpu", name, "--help").stdout.startswith(f"usage: hostler tpu {name} ")


@pytest.mark.parametrize(("name", "header"), [("hostler.toml", ""), ("pyproject.toml", "[tool.hostler]")])
def test_a_sites_rules_replace_the_built_in_ones(project, name, header):
    project.write(name, header + SITE)
    assert reroute("172.16.1.5:8470") == "site:20261"
    assert reroute("10.2.0.18:8470", "gw") == "10.2.0.18:8470"

    def routed(*words, **env):
        return project.hostler("tpu", "reroute", *words, "172.16.1.5:8470", env=env).stdout.strip()

    assert routed() == "site:20261"
    assert routed(TPU_HOST="variable") == "variable:20261"
    assert routed("--tpu-host=flag", TPU_HOST="variable") == "flag:20261"
    assert routed("--tpu-host=none") == "172.16.1.5:8470"
    assert "172.16.0.1:8470" in project.refuses("tpu", "reroute", "172.16.0.1:8470")
    project.write(name, header + SITE.replace("+ D", "+ E"))
    assert f"{name}: tpu-rules" in project.refuses("tpu", "reroute", "x")


def test_a_runs_options_reach_its_code(project):
    project.write("hostler.toml", '[preset.far]\ntpu-host = "gw"\ntpu-rules = ["*.*.*.*:1 -> D", "*.*.*.*:2 -> 9"]')
    project.write("a.py", "import hostler.tpu\ndef fit(): return [hostler.tpu.reroute(f'1.2.3.4:{p}') for p in (1, 2)]")
    assert project.json("run", "--preset=far", "a.py:fit")["result"] == ["gw:4", "gw:9"]
    off = project.json("run", "--preset=far", "--tpu-host=", "a.py:fit", env={"TPU_HOST": "other"})
    assert off["result"] == ["1.2.3.4:1", "1.2.3.4:2"]


def test_rerouting_needs_no_tensorflow(project):
    hidden = "import sys; sys.modules['tensorflow'] = None; "
    script = hidden + "import hostler.tpu; print(hostler.tpu.reroute('10.2.0.18:8470', 'gw'))"
    assert project.python("-c", script).stdout == "gw:2018\n"
    command = hidden + "from hostler._core.cli.main import main; sys.exit(main())"
    assert project.python("-c", command, "tpu", "reroute", "--tpu-host=gw", "10.2.0.18:8470").stdout == "gw:2018\n"
    assert "pip install tensorflow" in project.python("-c", command, "tpu", "shell", status=2).stderr
