import pytest

TABLE = ("tabular", "data.path=people.csv", "data.ignore=[name]", "training.epochs=1")
CLASSES = ("data.target=income", "data.classes=[Low, High]")


@pytest.mark.parametrize(
    ("settings", "is_too_noisy"),
    [
        ((*CLASSES, "privacy.epsilon=0.5"), True),
        ((*CLASSES, "privacy.epsilon=8", "data.holdout=0.4"), False),
        (("data.target=hours", "privacy.epsilon=0.5", "privacy.ledger=budget.json"), True),
    ],
)
def test_a_dry_run_foretells_whether_the_metrics_can_be_read(run, train, people, settings, is_too_noisy):
    people()
    status, _, warned = run("train", *TABLE, *settings, "--dry-run")
    assert status == 0
    assert ("likely to be too noisy" in warned) == is_too_noisy
    assert bool(train(*TABLE, *settings)["evaluation"]["too_noisy"]) == is_too_noisy


def test_public_test_rows_need_no_warning(run, people):
    people()
    people("test.csv", 50, seed=1)
    status, _, warned = run("train", *TABLE, *CLASSES, "data.test_path=test.csv", "--dry-run")
    assert (status, "too noisy" in warned) == (0, False)
