import pytest

from truetune import Options, UsageError
from truetune.training.schedule import plan_schedule


def schedule(rows=1000, length=100, width=576, **options):
    return plan_schedule(Options(**options), rows, rows * length, width)[0]


@pytest.mark.parametrize(
    ("decay", "rates"),
    [
        ("constant", [5, 10, 10, 10, 10, 10]),
        ("linear", [5, 10, 10, 8, 6, 4]),
        ("cosine", [5, 10, 10, 8.828, 6, 3.172]),
    ],
)
def test_warm_up_then_decay(decay, rates):
    made = schedule(steps=6, lr=10, warmup=2, final_lr=2, schedule=decay)
    assert [made.lr(step) for step in range(1, 7)] == pytest.approx(rates, abs=1e-3)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"rows": 2}, (2, 10, 1e-3)),
        ({"rows": 40}, (4, 100, 8e-4)),
        ({"rows": 100_000}, (32, 3125, 2e-4)),
        ({"rows": 100_000, "method": "full", "width": 4096}, (32, 3125, 5e-6)),
        ({"rows": 8000, "length": 8192}, (4, 2000, 2e-4)),
        ({"rows": 100, "batch_size": 10, "epochs": 0.3}, (10, 3, 1e-3)),
    ],
)
def test_defaults_follow_the_data_and_the_method(given, expected):
    made = schedule(**given)
    assert (made.batch_size, made.steps, made.peak) == expected


@pytest.mark.parametrize(
    ("rows", "width", "method", "expected"),
    [
        (40, 768, "lora", (100, 1e-3)),
        (9600, 384, "lora", (900, 2e-3)),
        (64_000, 1024, "full", (2000, 3e-5)),
    ],
)
def test_defaults_for_an_encoder_that_classifies(rows, width, method, expected):
    options = Options(method=method)
    made = plan_schedule(options, rows, rows * 20, width, classifier=True, encoder=True)[0]
    assert (made.steps, made.peak) == expected


@pytest.mark.parametrize("options", [{"steps": 10, "warmup": 100}, {"lr": 1e-4, "final_lr": 0.1}])
def test_a_schedule_that_cannot_be_meant_is_refused(options):
    with pytest.raises(UsageError, match=r"--warmup|--final-lr"):
        schedule(**options)
