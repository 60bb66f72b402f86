import pytest

from eegdrive_bids.core.errors import EegdriveError
from eegdrive_bids.report.style import create_figure, save_figure


@pytest.mark.parametrize(
    ("suffix", "magic_bytes"), [(".png", b"\x89PNG"), (".SVG", b"<?xml"), (".pdf", b"%PDF")]
)
def test_save_figure_selects_format_by_suffix(tmp_path, suffix, magic_bytes):
    figure = create_figure(r"$\nope$ 運転", True, 4, 3)
    assert figure.get_suptitle().startswith("SYNTHETIC DATA")
    save_figure(figure, str(tmp_path / f"new/figure{suffix}"))
    (written,) = (tmp_path / "new").iterdir()
    assert written.read_bytes().startswith(magic_bytes)


def test_save_figure_with_unknown_suffix(tmp_path):
    with pytest.raises(EegdriveError, match=r"Choose from: \.png, \.svg, \.pdf"):
        save_figure(create_figure("", False, 4, 3), tmp_path / "figure.docx")
    assert not list(tmp_path.iterdir())
