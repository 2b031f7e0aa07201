import pytest

from fedjury.node.simulation.attackers import choose_attackers
from fedjury.node.simulation.run import check
from fedjury.node.simulation.scenario import read_scenario
from fedjury.protocol.errors import FedjuryError
from tests.node.simulation.scenarios import EXAMPLES, scenario

JOB = "[job]\nrounds = 2\n"
FIVE = "[sites]\ncount = 5\n"
ATTACK = f"{FIVE}{JOB}[[attacks]]\n"


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.toml")), ids=lambda path: path.stem)
def test_the_examples_are_sound(path):
    assert check(read_scenario(path)).planted


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (JOB, "lacks the setting `sites`"),
        (f"format = 2\n{FIVE}{JOB}", "newer fedjury"),
        (f"{FIVE}trainer = 2\n{JOB}", "no setting `trainer`"),
        (f"{FIVE}trainers = 6\n{JOB}", "more trainers than the 5 sites"),
        (f"{FIVE}trainers = 2\ntesters = 2\n{JOB}", "site-2 has no role"),
        (f"{FIVE}{JOB}seed = 3", "itself sets `seed`"),
        (f"{FIVE}{JOB}rules.judge = 'wise'", "'wise'.*choose from: .*jury"),
        (f"compare = [{{name = 'published', peers = 0}}]\n{FIVE}{JOB}", "bad parameter"),
        (f"plugins = ['gone.py']\n{FIVE}{JOB}", "gone.py does not load"),
        (f"correlate = true\ndata.holdout = 0\n{FIVE}{JOB}", "needs a hold-out"),
        (f"data.parts = ['a.npz']\n{FIVE}{JOB}", "for each of the 5 sites"),
        (f"data.label_concentration = nan\n{FIVE}{JOB}", "label_concentration"),
        (f"{ATTACK}name = 'nois'\ncount = 1", "no attack 'nois'.*noise"),
        (f"{ATTACK}name = 'noise'", "exactly one of"),
        (f"{ATTACK}name = 'noise'\ncount = 5", "only 4 have its role"),
        (f"{ATTACK}name = 'noise'\nsites = ['site-5']", "no site 'site-5'"),
        (f"{ATTACK}name = 'noise'\nsites = ['site-0']", "stays honest"),
        (f"{ATTACK}name = 'noise'\nsame_sites = true", "is the first"),
        (f"{ATTACK}name = 'noise'\ncount = 1\nfirst_round = 4", "never acts"),
        (f"{ATTACK}name = 'noise'\ncount = 1\nparams.sigma = 1", "choose from: deviation"),
        (f"{ATTACK}name = 'scale'\ncount = 1\nparams.factor = 'big'", "parameter 'factor'"),
        (f"{ATTACK}name = 'tenth'\ncount = 1\nparams.share = 0", "share of its examples"),
        (f"{ATTACK}name = 'frame'\ncount = 1\nparams.victim = 'site-9'", "no site 'site-9'"),
        (f"{FIVE}trainers = 2\n{JOB}[[attacks]]\nname = 'scale'\nsites = ['site-3']", "a trainer"),
    ],
)
def test_a_mistake_is_named_before_any_data_is_read(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(FedjuryError, match=message):
        check(read_scenario(tmp_path / "s.toml"))


def test_attacks_are_drawn_apart_among_the_sites_with_their_role():
    attacks = [
        {"name": "scale", "count": 3},
        {"name": "noise", "count": 5},
        {"name": "random", "sites": ["site-1"]},
    ]
    drawn = set()
    for seed in range(5):
        plan = scenario(12, sites={"trainers": 6}, attacks=attacks, seed=seed)
        scalers, liars, named = (set(injected.sites) for injected in choose_attackers(plan).planted)
        assert scalers < {"site-2", "site-3", "site-4", "site-5"}
        assert len(scalers | liars | named | {"site-0"}) == 10
        drawn.add(frozenset(liars))
    assert len(drawn) > 1
