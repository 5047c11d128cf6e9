import re

import pytest

from benchmarks import uncertainty
from tests.evaluation.generated import TASKS
from tests.reporting.test_uncertainty import made_up_run


def test_it_prints_the_coverage_of_each_case_and_the_two_gains(tmp_path, monkeypatch, capsys):
    folder, manifest, test, cases = made_up_run(tmp_path, TASKS["single_label"], val_rows=999)
    folder.write_manifest(manifest)
    test.save(folder, "test")
    monkeypatch.setattr("sys.argv", ["uncertainty", str(tmp_path), "--coverage=0.8"])
    uncertainty.main()
    printed = capsys.readouterr().out

    masked, simulated = re.search(r"missing_text +70 +(\S+)%.* 200 +(\S+)%", printed).groups()
    assert [float(masked), float(simulated)] == pytest.approx([80, 80], abs=10)
    is_right = test.logits.argmax(2) == test.index.labels[:, None]
    whole_gain = is_right[:, 0].mean() - is_right[range(200), cases].mean()
    at_random = float(re.search(r"(\S+) at random", printed)[1])
    assert at_random == pytest.approx(whole_gain / 5, rel=0.1)
