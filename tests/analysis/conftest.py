from tests.report.conftest import effect_study, null_study, small_study  # noqa: F401
