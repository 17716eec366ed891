from dataclasses import dataclass

import numpy as np

from curate import ExactDeduplicator, Pipeline, Stage


@dataclass(frozen=True)
class Notes(Stage):
    def process(self, batch, ledger):
        ledger.measure("line", np.array(batch["_line"]))
        batch = ledger.drop(batch, np.array(batch["_line"]) == 1, "first")
        ledger.count("noted", len(ledger.measures) + len(ledger.examples))
        return batch


def test_only_a_run_that_writes_a_report_draws_samples_and_measures(tmp_path, capsys):
    pipeline = Pipeline(["a", "b", "b"], [Notes(), ExactDeduplicator()])
    assert sum(map(len, pipeline.stream(workers=1))) == 1
    table = capsys.readouterr().err
    assert "first" in table and "noted" not in table
    assert pipeline.run(tmp_path / "out", workers=1).stages[0].counts == {"noted": 2}
