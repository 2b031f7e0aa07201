from fedjury.node.harness import DIGITS, digit_sites, in_memory


async def test_a_partition_heals(tmp_path):
    async with in_memory(digit_sites(tmp_path, 4)) as federation:
        federation.network.delay = (0.01, 0.2)
        federation.network.partition(["site-2", "site-3"])
        job = await federation.submit(rounds=2, settings=DIGITS)
        await federation.clock.sleep(60)  # Virtual seconds.
        assert federation.status("site-0").jobs[0].waiting_for == ("site-2", "site-3")
        federation.network.heal()
        history = await federation.finish(job)
    assert history.rounds[-1].accuracy > 0.8
