from fedjury.node.score import Result, score

rows = [
    Result(1, site, "global", "global", 500, correct) for site, correct in [("a", 410), ("b", 395)]
]
for scored in score(rows):  # or score("reports.csv")
    print(scored.verdict.quality["accuracy"], scored.verdict.excluded_testers)
