import pytest

from tests.report.designs import build_study


@pytest.fixture(scope="session")
def effect_study():
    """The paper's design, with all simulated effects."""
    return build_study()


@pytest.fixture(scope="session")
def null_study():
    """The same ratings, with EEG that is independent of them."""
    return build_study(null=True)


@pytest.fixture(scope="session")
def small_study():
    return build_study(8, 4, targets=("fatigue",))
