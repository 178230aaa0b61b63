"""Options from flags and variables, and a container's limits."""

from mapdoctor.wire import limits, options


def test_a_flag_wins_over_its_variable(monkeypatch):
    monkeypatch.setenv("MAPDOCTOR_STALL_AFTER", "9")
    monkeypatch.setenv("MAPDOCTOR_REBALANCE", "1")
    assert options.resolve({}) == options.Options(stall_after=9, rebalance=True)
    assert options.resolve({"stall_after": "3", "rebalance": False}) == options.Options(stall_after=3)


def test_a_containers_limits_count(tmp_path):
    for folder in (tmp_path, tmp_path / "cpu", tmp_path / "memory"):
        folder.mkdir(exist_ok=True)
        (folder / "cpu.max").write_text("50000 100000\n")
        (folder / "memory.max").write_text("1000000\n")
        (folder / "memory.stat").write_text("anon 400000\nfile 500000\n")
    assert (limits.cores(str(tmp_path)), limits.memory(str(tmp_path))) == (0.5, (1_000_000, 600_000, True, False))
