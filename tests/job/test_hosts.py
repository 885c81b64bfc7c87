import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler._core.errors import UsageError
from hostler._core.job.hosts import Host, parse_hosts, read_hostfile, share_out, slurm_hosts
from hostler._core.job.job import Job
from hostler._core.job.outside_cluster import given_rank
from hostler._core.job.plan import plan
from hostler._core.job.settings import Settings
from hostler._core.job.target import Target
from hostler._core.machine.networks import Address, candidates


def spelled(hosts):
    return " ".join(map(str, hosts))


@pytest.fixture
def read(tmp_path):
    def write_and_read(content):
        data = content if isinstance(content, bytes) else content.replace(" / ", "\n").encode()
        (tmp_path / "hosts.txt").write_bytes(data)
        return spelled(read_hostfile(tmp_path / "hosts.txt"))

    return write_and_read


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("a:2,b:4", "a:2 b:4"),
        (" a:2, b:4, ", "a:2 b:4"),
        ("a:2 b:4", "a:2 b:4"),
        ("a,b", "a b"),
        ("[fd00::5]:2,ml@b:1", "[fd00::5]:2 ml@b:1"),
        ("head,g[08-10,15]", "head g08 g09 g10 g15"),
    ],
)
def test_lists_of_hosts(text, meaning):
    assert spelled(parse_hosts(text)) == meaning


@pytest.mark.parametrize(
    ("content", "meaning"),
    [
        ("a slots=4 / b slots=2", "a:4 b:2"),
        ("# rack 1 /  / a slots=2  # new", "a:2"),
        (b"\xef\xbb\xbf# rack 1\r\n\r\na\tSLOTS=2\t# new\r\n", "a:2"),
        ("a slots = 2", "a:2"),
        ("# rack 1\r\na slots=2".encode("utf-16"), "a:2"),
        ("# Gr\u00fcn\na slots=2".encode("latin-1"), "a:2"),
        ("a slots=2 max_slots=8 / b max-slots=4", "a:2 b:4"),
        ("fd00::5 slots=2", "[fd00::5]:2"),
        ("a:4 / b:2 user=ml", "a:4 ml@b:2"),
        ("a / a / b / a", "a:3 b:1"),
        ("a / b", "a b"),
        ("head,g[08-10,15]", "head g08 g09 g10 g15"),
        ("r[1-2]-n[9-10] slots=2", "r1-n9:2 r1-n10:2 r2-n9:2 r2-n10:2"),
    ],
)
def test_hostfiles_as_people_write_them(read, content, meaning):
    assert read(content) == meaning


@pytest.mark.parametrize(
    "line",
    [
        *(f"a slots={slots}" for slots in ("0", "-1", "two", "1.5", "")),
        *("b slots=2", "a slot=2", "-oProxyCommand=x", "n[1-999999999]", "n[3-1]", "a;b", "a user=-x", "a:2 slots=2"),
    ],
)
def test_a_bad_line_is_named_with_its_text(read, line):
    with pytest.raises(UsageError) as caught:
        read(f"b slots=2 / {line}")
    assert f'hosts.txt, line 2: "{line}": ' in str(caught.value)


def test_no_hosts_are_never_this_machine(project):
    project.write("train.py", "")
    project.write("empty", "# none yet")
    assert "names no host" in project.refuses("run", "--hostfile=empty", "train.py")
    assert "cannot read missing" in project.refuses("run", "--hostfile=missing", "train.py")
    assert "not both" in project.refuses("run", "--hosts=a", "--hostfile=empty", "train.py")
    assert "needs hosts" in project.refuses("run", "--on=ssh", "train.py")
    assert "did you mean slurm" in project.refuses("run", "--on=slrum", "train.py")
    assert "more than the hosts' 3 slots" in project.refuses("run", "--dry-run", "-n4", "--hosts=a:2,b:1", "train.py")


def test_flags_overrule_a_files_hosts(project):
    project.write("train.py", "import hostler\nhostler.main(lambda: 0)")
    project.write("hosts.txt", "a slots=1\nb slots=2")
    project.write("hostler.toml", 'hostfile = "hosts.txt"')

    def hosts(*words):
        return [worker["host"] for worker in project.json("run", "--dry-run", *words, "train.py")["workers"]]

    assert (hosts(), hosts("-n2"), hosts("--hosts=c:1"), hosts("--on=local")) == (
        list("abb"),
        list("ab"),
        ["c"],
        ["localhost"],
    )
    assert '"host": "c"' in project.python("train.py", "--dry-run", "--json", "--hosts", "c").stdout


def test_slurms_variables_are_expanded_without_scontrol():
    assert spelled(slurm_hosts("n[1-4]", "4(x3),2")) == "n1:4 n2:4 n3:4 n4:2"
    with pytest.raises(UsageError, match="do not fit"):
        slurm_hosts("n[1-4]", "4(x2)")


@given(st.text("ab1-:,[]@ ", max_size=14))
def test_any_list_is_refused_or_read_back_from_its_spelling(text):
    try:
        hosts = parse_hosts(text)
    except UsageError:
        return
    assert parse_hosts(",".join(map(str, hosts))) == hosts
    assert not any(host.name.startswith("-") for host in hosts)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=6), st.data())
def test_ranks_fill_the_first_slots_host_by_host(slots, data):
    count = data.draw(st.integers(1, sum(slots)))
    hosts = [Host(f"h{index}", own) for index, own in enumerate(slots)]
    workers = plan(Job(Target("file", "a.py"), Settings(workers=count)), 0, hosts).workers
    places = [(host.name, slot) for host in hosts for slot in range(host.slots)]
    assert [(worker.host, worker.local_rank) for worker in workers] == places[:count]
    shares = [host.slots for host in share_out(hosts, count)]
    assert sum(shares) == count
    assert 0 < min(shares) >= max(shares) - 1


def test_addresses_are_those_of_a_network_that_the_hosts_share():
    def host(number):
        own = [Address("lo", "127.0.1.1", 8), Address("docker0", "172.17.0.1", 16), Address("nat", "10.0.2.15", 24)]
        return f"h{number}", [
            *own,
            Address("ib0", f"10.1.0.{number}", 16),
            Address("eth0", f"10.2.0.{number}", 24, True),
        ]

    assert [[each.ip for each in way] for way in candidates([host(1), host(2)], None)] == [
        ["10.2.0.1", "10.2.0.2"],
        ["10.1.0.1", "10.1.0.2"],
    ]
    assert [each.ip for each in candidates([host(1), host(2)], "ib0")[0]] == ["10.1.0.1", "10.1.0.2"]


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 SLURM_PROCID=0", (3, 4, 1)),
        ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1", (1, 2, 1)),
        ("SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=3 SLURM_LOCALID=0 SLURM_STEP_ID=0", (2, 3, 0)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8", None),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_ID=4294967290", None),
        ("PMI_RANK=0 PMI_SIZE=1", None),
        ("PMI_RANK=1 PMI_SIZE=2 HOSTLER_RUN_NAME=a", None),
    ],
)
def test_the_rank_that_another_launcher_gave(variables, place):
    found = given_rank(dict(pair.split("=") for pair in variables.split()))
    assert (found and (found.rank, found.size, found.local_rank)) == place


@pytest.mark.parametrize(
    ("line", "limit"), [("g[0-9998] slots=4096", "250,000 slots"), (f"g[{'1,' * 500_000}1]", "10,000 hosts")], ids=len
)
def test_a_short_hostfile_cannot_stand_for_a_huge_plan(tmp_path, line, limit):
    (tmp_path / "hosts").write_text(line)
    with pytest.raises(UsageError, match=f"line 1.*limit of {limit}"):
        read_hostfile(tmp_path / "hosts")
