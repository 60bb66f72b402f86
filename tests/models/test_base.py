import pytest

from eegdrive_bids.models.base import redact_paths


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("No such file: '/home/Jane Doe/w.pt'", "No such file: 'w.pt'"),
        ("copy /a/b/c to /d/e/", "copy c to e/"),
        (r"C:\Users\jane\m.py:net", "m.py:net"),
        ("file:///srv/jane/w.pt", "w.pt"),
        *((text, text) for text in ("s3://b/c/w", "../a/b/m.py:net", "a / b / c", "1/2/3")),
    ],
)
def test_redact_paths(text, expected):
    assert redact_paths(text) == expected
