import json
import tomllib

import pytest
import rlp
from eth_keys import keys

from fedjury.contracts.besu import extra_data, write_network
from fedjury.node.cli.besu import besu
from fedjury.protocol.errors import FedjuryError


def test_extra_data_matches_the_example_in_besus_documentation():
    validators = [
        "64a702e6263b7297a96638cac6ae65e6541f4169",
        "3923390ad55e90c237593b3b0e401f3b08a03185",
        "aefdb9a738c9f433e5b6b212a6d62f6370c2f692",
        "c7eeb9a4e00ce683cf93039b212648e01c6c6b78",
    ]
    expected = "f87aa0" + "00" * 32 + "f85494" + "94".join(validators) + "c080c0"
    assert extra_data([bytes.fromhex(address) for address in validators]).hex() == expected


def test_each_validator_gets_its_own_key_and_the_same_network(tmp_path, capsys):
    besu(
        tmp_path / "net",
        ["10.0.0.1", "10.0.0.1:30304", "[fd00::1]", "Ledger.example"],
        as_json=True,
    )
    assert json.loads(capsys.readouterr().out)["tolerates"] == 1
    folders = sorted((tmp_path / "net").iterdir())
    (genesis,) = {(folder / "genesis.json").read_text() for folder in folders}
    public = [
        keys.PrivateKey(bytes.fromhex((f / "key").read_text()[2:])).public_key for f in folders
    ]
    validators = rlp.decode(bytes.fromhex(json.loads(genesis)["extraData"][2:]))[1]
    assert sorted(validators) == sorted(key.to_canonical_address() for key in public)
    addresses = ["10.0.0.1:30304", "[fd00::1]:30303", "ledger.example:30303"]
    peers = [
        f"enode://{key.to_hex()[2:]}@{at}" for key, at in zip(public[1:], addresses, strict=True)
    ]
    assert json.loads((folders[0] / "static-nodes.json").read_text()) == peers
    configs = [tomllib.loads((folder / "config.toml").read_text()) for folder in folders]
    assert [config["rpc-http-port"] for config in configs] == [8545, 8546, 8545, 8545]
    hosts = [config.get("p2p-host") for config in configs]
    assert hosts == ["10.0.0.1", "10.0.0.1", "fd00::1", None]
    assert [config["tx-pool-enable-balance-check"] for config in configs] == [False] * 4
    assert int(json.loads(genesis)["baseFeePerGas"], 16) == 0
    assert {(folder / "key").stat().st_mode & 0o777 for folder in folders} == {0o600}
    with pytest.raises(FedjuryError, match="no key is overwritten"):
        write_network(tmp_path / "net", ["10.0.0.1"])


@pytest.mark.parametrize("validators", [[], ["a", "a:30303"], ["a:0"], ["a b"], ["http://a"]])
def test_bad_addresses_write_nothing(tmp_path, validators):
    with pytest.raises(FedjuryError):
        write_network(tmp_path / "net", validators)
    assert not (tmp_path / "net").exists()
