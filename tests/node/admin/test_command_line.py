import json
import logging
import signal
import stat
import subprocess
import sys

import pytest

from fedjury.node.admin.draft import read_draft
from fedjury.node.cli import main
from fedjury.node.cli.new_home import configure
from fedjury.node.config.endpoints import free_loopback_endpoints
from fedjury.node.config.home import Home
from fedjury.node.launcher.processes import (
    FEDJURY,
)
from fedjury.node.runtime import logs
from fedjury.protocol.errors import FedjuryError
from fedjury.scripts.drills.sites import DrillSite, supervised


@pytest.fixture
def fedjury(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fedjury", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        out, err = capsys.readouterr()
        if ending.value.code:
            assert out == "" and len(err.splitlines()) == 1
            raise FedjuryError(err)
        return json.loads(out) if "--json" in arguments else out

    return run


@pytest.fixture
def north(tmp_path, fedjury):
    (endpoint,) = free_loopback_endpoints(1)
    made = fedjury("init", tmp_path / "north", "--address", endpoint, "--json")
    assert (made["member"], made["advertise"]) == ("north", [endpoint])
    return DrillSite(tmp_path / "north")


def test_one_daemon_runs_in_a_home_logs_json_and_stops_cleanly(north, fedjury, tmp_path):
    north.options, folder = ["--json"], north.home.folder
    with supervised([north]):
        north.status()
        second = north.run(*FEDJURY, "run", folder, check=False)
        assert second.returncode == 1 and "already running" in second.stderr
        invited = fedjury("invite", folder, "--name", "south", "--json")
        assert invited["motion"]["carried"]
        assert fedjury("join", tmp_path / "s", invited["token"], "--json")["member"] == "south"
        assert fedjury("members", folder, "--remove", "south", "--json")["carried"]
        states = {m["name"]: m["state"] for m in fedjury("members", folder, "--json")["members"]}
        assert states == {"north": "this site", "south": "removed"}
        assert fedjury("status", folder, "--json")["running"]
        north.process.send_signal(signal.SIGTERM)
        assert north.process.wait() == 0
    lines = [json.loads(line) for line in north.log.read_text().splitlines()]
    assert {"level": "info", "member": "north", "message": "stopping"}.items() <= next(
        line.items() for line in lines if line["message"] == "stopping"
    )
    assert not north.home.control_file.exists()
    assert "north is stopped" in fedjury("status", folder)
    private = [north.home.config_file, *north.home.keys.iterdir()]
    assert {stat.S_IMODE(file.stat().st_mode) for file in private} == {0o600}


def test_the_status_imports_nothing_heavy(north):
    line = [sys.executable, "-X", "importtime", *FEDJURY[1:], "status", north.home.folder]
    trace = subprocess.run(line, capture_output=True, text=True, check=True).stderr
    imported = {entry.split("|")[-1].strip() for entry in trace.splitlines()}
    assert "fedjury.node.admin.status" in imported
    assert not imported & {"torch", "web3", "numpy", "aiohttp", "eth", "cryptography.x509"}


def test_a_site_submits_approves_and_cancels_with_its_daemon_stopped(north, fedjury, five_sites):
    config, folder = north.home.config_file, north.home.folder
    config.write_text(
        config.read_text().replace("[data]", f"[data]\nmain = '{five_sites[0].data}'")
    )
    (folder / "job.toml").write_text('name = "a\\u001b[2J"\nrounds = 2\nprivacy = "open"')
    said = fedjury("submit", folder, folder / "job.toml", "--beyond-policy")
    assert "With fewer than three testers" in said and str(five_sites[0].data) in said
    assert "\x1b" not in said + fedjury("status", folder)
    assert fedjury("approve", folder, "--show", "--json")["job"]["rounds"] == 2
    assert fedjury("cancel", folder, "--json")["carried"]
    assert fedjury("status", folder, "--json")["jobs"][0]["state"] == "cancelled"


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("status {new}", "no node's home"),
        ("init {new} --address 0.0.0.0", "no peer can reach"),
        ("init {new} --address http://north", "not an endpoint"),
        ("init {new} --data nowhere.csv", "nothing at 'nowhere.csv'"),
        ("init {new} --data . --data ..", "gives main twice"),
        ("init {new} --proxy proxy:3128", "not a URL"),
        ("init {new} --workload mine.py", "NAME=FILE.py:CLASS"),
        ("init {new} --ledger ftp://[", "URL or token is malformed"),
        ("join {new} fedjury-invitation-abc", "not a whole invitation"),
    ],
)
def test_a_mistake_gives_one_sentence(fedjury, tmp_path, line, complaint):
    with pytest.raises(FedjuryError, match=complaint):
        fedjury(*line.format(new=tmp_path / "new").split())
    assert not Home(tmp_path / "new").membership_file.exists()


@pytest.mark.parametrize("path", ["", " "])
def test_an_empty_data_path_is_refused_by_its_alias(tmp_path, path):
    home = Home(tmp_path)
    home.config_file.write_text(f'format = 1\n[data]\nmain = "."\nscans = "{path}"')
    with pytest.raises(FedjuryError, match=r"node\.toml, the data 'scans' has an empty path"):
        home.config()


@pytest.mark.parametrize(
    ("addresses", "listen", "expected"),
    [
        ([], "", ("", ())),
        (["north.example"], "", (":7470", ("north.example:7470",))),
        (["north.example:443"], "8443", (":8443", ("north.example:443",))),
        (["north.example"], "10.0.0.1:9000", ("10.0.0.1:9000", ("north.example:9000",))),
        (
            ["2001:db8::1", "[2001:db8::2]"],
            "",
            (":7470", ("[2001:db8::1]:7470", "[2001:db8::2]:7470")),
        ),
        (["127.0.0.1:9000"], "", ("127.0.0.1:9000", ("127.0.0.1:9000",))),
    ],
)
def test_addresses(addresses, listen, expected):
    config = configure(addresses, listen, [], [], "")
    assert (config.listen, config.advertise) == expected


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("round = 3", "no setting `round`; is it `rounds`"),
        ("[settings]\nrounds = 3", "`rounds` stands below a .table. heading"),
        ("rounds = 3\n[sites.a]\nseed = 1", "`seed` stands below"),
        ('rounds = "3"', "expected a whole number, got text in quotes, at `rounds`"),
        ("format = 2\nrounds = 3", "newer fedjury"),
        ("rounds = 3\nweights = 'none.pt'", "no file of weights"),
        ("rounds = 3\nsettings.a = " + "9" * 30, "too large"),
        ("rounds = 3\nsettings.a = " + "[" * 99 + "]" * 99, "too deep"),
    ],
)
def test_a_mistake_in_a_job_file_is_named(tmp_path, text, complaint):
    (tmp_path / "job.toml").write_text(text)
    with pytest.raises(FedjuryError, match=complaint):
        read_draft(tmp_path / "job.toml")


def test_the_log_limits_repeated_lines_and_says_so(monkeypatch):
    now = [0]
    monkeypatch.setattr(logs.time, "monotonic", lambda: now[0])
    limit = logs.RateLimit()

    def passes(text):
        record = logging.makeLogRecord({"msg": "%s", "args": (text,)})
        return limit.filter(record) and record.getMessage()

    assert sum(bool(passes("again")) for _ in range(100)) == logs.MAX_REPEATS
    assert passes("another") == "another"
    now[0] = 61
    assert passes("again") == "again (90 lines before this were left out)"
