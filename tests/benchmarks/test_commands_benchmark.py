import subprocess
import sys

import pytest

from benchmarks.commands import calls, datasets, processes, results
from benchmarks.commands.results import Result


def measured(call, size, seconds, megabytes, state="cold"):
    rows = {"small": 100, "large": 1000}[size]
    return Result("table", rows, call, {"seconds": seconds, "megabytes": megabytes}, size, state)


def benchmark(*arguments):
    command = [sys.executable, "-m", "benchmarks.commands", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_only_a_cost_that_grows_faster_than_the_rows_is_flagged():
    found = [
        measured("train", "small", 20, 500),
        measured("train", "large", 200, 5000),
        measured("train", "small", 2, 500, "warm"),
        measured("train", "large", 30, 500, "warm"),
        measured("report", "small", 2, 100),
        measured("report", "large", 2, 1100),
        measured("export", "large", 900, 9000),
    ]
    assert results.grown_too_fast(found) == [
        "train on table, warm, takes 15.0 times the time for 10.0 times the rows.",
        "report on table, cold, takes 11.0 times the memory for 10.0 times the rows.",
    ]


@pytest.mark.parametrize(("seconds", "status"), [(19, 0), (21, 1)])
def test_pieces_are_shown_together_and_fast_growth_fails_the_benchmark(tmp_path, seconds, status):
    results.write(tmp_path / "small.json", [measured("train", "small", 2, 500)])
    results.write(tmp_path / "large.json", [measured("train", "large", seconds, 700)])
    shown = benchmark("--show", tmp_path / "small.json", tmp_path / "large.json")
    assert shown.returncode == status
    cells = [cell.strip() for cell in shown.stdout.splitlines()[2].split("|")[1:-1]]
    assert cells == ["train", "2.0 s, 0.50 GB", f"{seconds}.0 s, 0.70 GB"]


def test_a_call_is_charged_its_own_peak_memory(tmp_path):
    # From a new process, since Linux would count this one's peak in.
    program = """
import sys
from benchmarks.commands import processes
for size in 300_000_000, 100_000_000:
    print(processes.run([sys.executable, "-c", f"b'x' * {size}"], sys.argv[1])["megabytes"])
"""
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True)
    assert [float(line) for line in output.split()] == pytest.approx([315, 115], abs=15)


def test_a_failed_call_is_no_measurement(tmp_path):
    with pytest.raises(processes.Failed, match="failed:\nout of luck"):
        processes.run([sys.executable, "-c", "raise SystemExit('out of luck')"], tmp_path)


def test_the_small_dataset_has_a_tenth_of_the_rows_and_all_their_files(tmp_path):
    name = "+".join(datasets.KINDS)
    datasets.write(name, tmp_path / "large", scale=0.25)
    large = datasets.Dataset(name, tmp_path / "large", datasets.inputs_of(name))
    small = large.thinned(tmp_path / "small", 10)
    assert (large.count_rows(), small.count_rows()) == (50, 6)  # 35, 5 and 10, each rounded up.
    for row in datasets.read_rows(small.table("train")):
        assert set(row) == {*small.kinds, "label"}
        assert all((small.folder / row[kind]).is_file() for kind in ("image", "audio", "video"))


@pytest.mark.slow
def test_every_call_is_measured_cold_and_warm(tmp_path):
    out = tmp_path / "out.json"
    finished = benchmark("--data=table", "--sizes=small", "--peers", f"--out={out}")
    assert finished.returncode == 0, finished.stderr
    found = {(result.call, result.state): result.measurement for result in results.read(out)}
    expected = {(call, state) for call in calls.COMMANDS for state in ("cold", "warm")}
    assert set(found) == expected | {("histogram boosting", "cold")}
    for call in "train", "estimator", "histogram boosting":
        assert found[call, "cold"]["accuracy"] > 0.5  # There are four classes.
