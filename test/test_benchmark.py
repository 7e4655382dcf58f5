"""The benchmark command reports and draws what it is given. Nothing here depends on a time."""

import json
import sys

import pytest
from peers import ROOT, run_command, run_python


@pytest.mark.slow
def test_figures_are_printed_kept_and_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    figures, chart = tmp_path / "figures.jsonl", tmp_path / "chart.svg"
    small = "--mib=16", "--call-mib=1", "--rounds=1", "--only=flat", f"--folder={tmp_path}"
    out = run_command(
        [sys.executable, "-m", "tools.benchmarks.kv", *small], cwd=ROOT, BENCHMARK_FIGURES=figures
    ).stdout
    kept = {figure["name"]: figure for figure in map(json.loads, figures.read_text().splitlines())}
    write = kept["s for a range write"]
    ratio = write["ours"] / write["baselines"]["flat file"]
    assert f"ratio {ratio:.3f} | target 1: {'met' if ratio <= 1 else 'MISSED'}" in out

    run_command(
        [
            sys.executable,
            ROOT / "tools/benchmark.py",
            "--figures",
            figures,
            "--chart",
            chart,
            "--only",
        ]
    )
    assert "KVTensor range write" in chart.read_text() and "Pin new" not in chart.read_text()


def test_a_missing_package_is_named_before_anything_is_timed():
    source = f"""
        import sys
        sys.path.insert(0, {str(ROOT / "tools")!r})
        sys.modules.update(matplotlib=None, torchvision=None)
        import benchmark
        from benchmarks import workloads
        assert workloads.runnable(["convolutions"]) == []
        sys.argv[1:] = "--chart", "unused.svg", "--only"
        benchmark.main()
        """
    done = run_python(source, check=False)
    assert done.stdout.splitlines() == [
        "convolutions is left out, since it needs torchvision: pip install '.[benchmark]'"
    ]
    assert "--chart needs matplotlib: pip install '.[benchmark]'" in done.stderr


@pytest.mark.cuda
def test_an_allocator_is_never_compared_with_itself():
    source = """
        import os
        from tools.benchmarks.side_by_side import started
        print(os.environ["TORCH_IPCRC_ENABLE"])
        with started({}):
            pass
        """
    done = run_python(source, check=False, TORCH_IPCRC_ENABLE="1", TORCH_IPCRC_AUTO_INSTALL="0")
    assert done.stdout == "0\n"
    assert "our allocator is not installed in a process that is to measure it" in done.stderr


@pytest.mark.cuda
def test_a_folder_that_is_no_checkout_is_refused(tmp_path):
    command = [sys.executable, ROOT / "tools/benchmark.py", "--beside", "absent", "--only"]
    done = run_command(command, check=False, cwd=tmp_path)
    assert f"{tmp_path}/absent has no torch_ipcrc/" in done.stderr
    assert "These did not finish: other_checkout." in done.stderr
