from fedjury.node.harness import digit_sites, in_memory


async def test_a_private_job_learns(tmp_path):
    settings = {"classes": 10, "shape": [64], "center": [0.25], "spread": [0.5]}
    async with in_memory(digit_sites(tmp_path, 3)) as federation:
        history = await federation.run(rounds=10, privacy="private", settings=settings)
    assert history.rounds[-1].accuracy > 0.7
