import msgpack
import pytest

from fedjury.scripts.fuzz.run import run
from fedjury.scripts.fuzz.targets import TARGETS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@pytest.mark.parametrize(
    ("target", "cases"), {"frames": 1000, "tokens": 1000, "bundles": 25, "pages": 40}.items()
)
async def test_damaged_input_is_taken_or_refused(folder, target, cases):
    result = await run(await TARGETS[target](folder), range(cases))
    assert not result.crashes, "\n".join(result.crashes.values())
    assert result.endings["taken"] and result.endings["refused"]


async def test_the_fuzzer_finds_a_parser_that_trusts_its_input(folder, monkeypatch):
    def careless(kind, data):
        return kind(**msgpack.unpackb(data))

    monkeypatch.setattr("fedjury.node.admin.tokens.decode", careless)
    assert (await run(await TARGETS["tokens"](folder), range(50))).crashes
