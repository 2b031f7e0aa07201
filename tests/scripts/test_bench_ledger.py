from fedjury.scripts.bench_ledger import measure


async def test_the_four_ledger_tests_run_on_the_embedded_chain():
    assert [len(times) for times in (await measure(None, tries=2)).values()] == [2, 2, 2, 2]
