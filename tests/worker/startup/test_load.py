import pytest
from duoscore.worker.startup import load
from harness import Worker


@pytest.mark.parametrize(
    ("flags", "scheme", "said"), [("avx2 avx512_bf16", None, True), ("avx2", None, False), ("amx_bf16", "fp32", False)]
)
def test_a_cpu_with_bf16_units_is_told_of_the_faster_scheme(
    checkpoints, tmp_path, monkeypatch, caplog, flags, scheme, said
):
    (info := tmp_path / "cpuinfo").write_text(f"flags\t: fpu {flags}\n")
    monkeypatch.setattr(load, "_CPU_INFO", info)
    monkeypatch.setattr(load, "_SLOW_BYTES", 0)
    with Worker(checkpoints("llama"), scheme=scheme):
        assert ("--scheme bf16 is faster" in caplog.text) == said
