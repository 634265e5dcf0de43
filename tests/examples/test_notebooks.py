"""The notebooks, in a real kernel."""

import nbformat
import pytest
from nbclient import NotebookClient

from tests.examples.conftest import EXAMPLES

# A run is [logger, monitor, ...]. Its clock differs from time to time, and nothing else may.
RECORDED = """
import pytest
def recorded(run):
    assert len(run[1].history) >= 3
    return [value for row in run[1].history for key, value in sorted(row.items()) if key != "seconds"]
first = runs
"""
SAME_AGAIN = "for name in runs: assert runs is not first and recorded(runs[name]) == recorded(first[name]), name"
SAME_FORKED = "for name in forked: assert recorded(forked[name]) == pytest.approx(recorded(runs[name]), rel=1e-4), name"


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("name", "smaller", "pictures", "check"),
    [
        ("topologies", "EPOCHS = 2", 5, "assert forked['ring'][2].history[-1]['dopt/bytes_sent'] > 0"),
        ("federated", "ROUNDS = 3", 4, "assert forked['FedAvg'][1].cohorts == runs['FedAvg'][1].cohorts"),
    ],
    ids=["topologies", "federated"],
)
def test_a_notebook_runs_with_a_cell_run_twice_and_a_fork(tmp_path, monkeypatch, name, smaller, pictures, check):
    monkeypatch.setenv("PYTHONPATH", f"{EXAMPLES}:{EXAMPLES.parent}")
    monkeypatch.delenv("MPLBACKEND")
    monkeypatch.delenv("OMP_NUM_THREADS")  # nobody sets it for a kernel
    book = nbformat.read(EXAMPLES / f"{name}.ipynb", as_version=4)
    sources = {cell.id: cell.source for cell in book.cells if cell.cell_type == "code"}
    added = {"settings": [smaller], "compare": [RECORDED, sources["compare"], SAME_AGAIN], "fork": [SAME_FORKED, check]}
    assert added.keys() <= sources.keys()
    assert "devices=2" in sources["fork"]
    book.cells = [nbformat.v4.new_code_cell(text) for key in sources for text in [sources[key], *added.get(key, [])]]

    NotebookClient(book, timeout=300, resources={"metadata": {"path": str(tmp_path)}}).execute()

    assert sum("image/png" in output.get("data", {}) for cell in book.cells for output in cell.outputs) == pictures
