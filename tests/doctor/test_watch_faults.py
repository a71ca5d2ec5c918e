"""Each fault in faults/ is named, and the same job without it raises no alarm."""

import pytest

from doctor.faults import Fault, course, data, loss, masks, updates
from doctor_kit import alarms, watched

each_fault = pytest.mark.parametrize(
    "fault",
    [
        pytest.param(fault, id=name)
        for module in (course, data, loss, masks, updates)
        for name, fault in vars(module).items()
        if isinstance(fault, Fault)
    ],
)


@each_fault
def test_the_cause_is_named_first_and_once(fault, tmp_path):
    run = watched(fault.job, True, tmp_path, crashes=fault.crashes)
    assert alarms(run) == [fault.code], run.findings
    assert run.findings[0].fix and fault.fix in run.findings[0].fix, run.findings
    assert run.findings[0].confirmed or not fault.confirmed, run.findings


@each_fault
def test_the_healthy_twin_is_clean(fault, tmp_path):
    run = watched(fault.job, False, tmp_path)
    assert not alarms(run), run.findings
    assert run.metrics


@pytest.mark.parametrize(("rates", "rewound"), [([1e-3, 5e-4, 1e-4], False), ([1e-3] * 3, True)])
def test_stages_and_trials_may_each_have_an_optimiser(rates, rewound):
    assert not watched(updates.in_epochs, rates, rewound=rewound).findings
