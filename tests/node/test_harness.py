from fedjury.node.harness import DIGITS, digit_sites, in_memory, over_sockets


async def test_a_few_lines_run_a_job_in_memory(tmp_path):
    async with in_memory(digit_sites(tmp_path, 4)) as federation:
        history = await federation.run(rounds=3, privacy="open", settings=DIGITS)
    assert [r.aggregator for r in history.rounds] == ["site-0", "site-1", "site-2"]
    assert history.rounds[-1].accuracy > 0.8


async def test_real_sockets_give_the_same_models_as_the_network_in_memory(tmp_path):
    sites, models = digit_sites(tmp_path, 3), []
    for harness in (in_memory, over_sockets):
        async with harness(sites) as federation:
            history = await federation.run(rounds=2, privacy="open", settings=DIGITS)
        models.append([r.record.model for r in history.rounds])
    assert models[0] == models[1]
    assert len({history.job.model, *models[0]}) == 3
