from harness import Worker


def test_love_and_hate_fall_on_opposite_sides():
    with Worker(None) as worker:
        question = {"q": {"type": "noul", "instructions": "Is this positive?"}}
        love, hate = (worker.score({"state": f"I {verb} it", "questions": question}) for verb in ("love", "hate"))
    for role in ("K", "U", "Duo"):
        assert love[role]["answers"]["q"]["noul"] > 0.5 > hate[role]["answers"]["q"]["noul"]
