"""Giving up on a rank neither cuts another's work short nor hides its failure."""

import pytest

from tests.support import hpcdl

SCRIPT = """
import pathlib, sys, time, torch
from hpcdl.torch import elastic

def main():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    keys = {"faults.silent_seconds": 2, "easgd.mode": "async", "easgd.tau": 2}
    with elastic(model, optimizer, torch.ones(400, 2), 4, 1, "run", overrides=keys) as run:
        for x in run:
            time.sleep(1000 if run.worker == 2 else 0.01)
            optimizer.zero_grad(), model(x).square().mean().backward(), optimizer.step()
    if run.worker == 1:  # which is not the main worker
        time.sleep(2)
        pathlib.Path("result").touch()
        return 3

sys.exit(main())
"""


@pytest.mark.slow
def test_a_rank_finishes_its_script_and_gives_its_status_after_another_got_stuck(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    result = hpcdl("run", "-n", 4, "script.py", cwd=tmp_path)
    assert (result.returncode, (tmp_path / "result").exists()) == (3, True), result.stderr
