"""The script keeps its terminal."""

from pathlib import Path

from support.commands import wait_until, write
from support.jobs import TerminalJob


def test_the_script_has_a_terminal_and_pdb_works_on_it():
    write(
        "train.py",
        """
        import os
        print("terminals", *map(os.isatty, (0, 1, 2)), os.get_terminal_size().columns)
        print("foreground", os.tcgetpgrp(0) == os.getpgrp())
        answer = 6
        breakpoint()
        print("went on with", answer, end="")
        """,
    )
    with TerminalJob("train.py", env={"PYTHONBREAKPOINT": ""}) as job:
        job.expect("(Pdb)")
        job.type("answer *= 7\ncontinue\n")
        assert job.wait() == 0
        lines = job.lines()
    assert lines[:2] == ["terminals True True True 80", "foreground True"]
    last = next(number for number, line in enumerate(lines) if line.endswith("went on with 42"))
    assert lines[last + 1].startswith("── stepscope · train.py · finished")


def test_a_finding_is_announced_once_above_an_unbroken_progress_bar():
    write(
        "train.py",
        """
        import itertools, os, time
        import torch
        from tqdm import tqdm

        for line in range(30):
            print("earlier output", line)
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for _ in tqdm(itertools.count(), desc="epoch", mininterval=0, bar_format="{desc} [{n}] end of bar"):
            if os.path.exists("enough"):
                break
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
            time.sleep(0.02)
        """,
    )

    def steps_shown():
        bar = job.lines()[-1]
        return int(bar.partition("[")[2].partition("]")[0]) if bar.endswith("end of bar") else 0

    with TerminalJob("train.py") as job:
        job.expect("gradients_not_cleared")
        announced = wait_until(steps_shown)
        wait_until(lambda: steps_shown() > announced + 100)  # Long enough for the rules to run again.
        Path("enough").touch()
        assert job.wait() == 0
        lines = job.lines()

    summary = next(number for number, line in enumerate(lines) if line.startswith("── stepscope · "))
    earlier, announcement, bar = lines[:30], lines[30 : summary - 1], lines[summary - 1]
    assert earlier == [f"earlier output {line}" for line in range(30)]
    assert announcement[0].startswith("── stepscope ─") and announcement[-1] == "─" * 80
    assert sum("gradients_not_cleared" in line for line in announcement) == 1
    assert not any("epoch [" in line or "end of bar" in line for line in announcement)
    assert bar.startswith("epoch [") and bar.endswith("] end of bar") and bar.count("epoch") == 1
    assert len(lines) - summary < 24
