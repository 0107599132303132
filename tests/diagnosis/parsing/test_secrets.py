"""Secrets in pasted dumps."""

from stagewatch.diagnosis.parsing.read import read_evidence


def test_a_dumped_command_line_loses_its_secrets():
    dump = """Process 41: python train.py --hf-token hf_0123456789 --lr 0.1
Thread 41 (idle): "MainThread"
    step (train.py:12)
    <module> (train.py:40)
"""
    evidence = read_evidence([("dump.txt", dump)]).model_dump_json()
    assert "python train.py --hf-token [redacted] --lr 0.1" in evidence
