import os
import shutil
from pathlib import Path, PurePosixPath, PureWindowsPath

import pooch
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eegdrive_bids import EegdriveError, fetch_dataset, pack_dataset
from eegdrive_bids.catalog import archive as archive_module
from eegdrive_bids.catalog.archive import (
    Archive,
    format_registry,
    is_portable,
    list_members,
    parse_registry,
)

ARCHIVES = [Archive("dataset.zip", "a" * 64, 5, 4), Archive("sub-01.zip", "b" * 64, 70, 60)]
TEXT = (
    f"# eegdrive-pack 1\n# size dataset.zip 5 4\ndataset.zip sha256:{'a' * 64}\n"
    f"# size sub-01.zip 70 60\nsub-01.zip sha256:{'b' * 64}\n# end\n"
)


def test_pack_is_deterministic(bids_root, tmp_path, read_files):
    pack_dataset(bids_root, tmp_path / "first", jobs=1)
    copy = shutil.copytree(bids_root, tmp_path / "elsewhere")
    os.utime(copy / "README", (1e9, 1e9))
    (copy / "README").chmod(0o700)
    pack_dataset(str(copy), str(tmp_path / "second"), jobs=2)
    assert read_files(tmp_path / "first") == read_files(tmp_path / "second")


def test_stock_pooch_reads_the_registry(bids_root, tmp_path):
    registry = pack_dataset(bids_root, tmp_path / "out")
    stock = pooch.Pooch(registry.parent, "")
    stock.load_registry(registry)
    assert stock.registry == {
        name: f"sha256:{pooch.file_hash(registry.parent / name)}"
        for name in ["dataset.zip", "sub-01.zip", "sub-02.zip", "sub-03.zip"]
    }


def test_only_bids_files_are_packed_and_the_others_are_listed(
    bids_root, tmp_path, read_files, caplog
):
    def write_files(files):
        for name, text in files.items():
            (bids_root / name).parent.mkdir(parents=True, exist_ok=True)
            (bids_root / name).write_text(text)

    write_files({"code/eegdrive.json": "{}", "phenotype/kss.json": "{}"})
    write_files({"phenotype/kss.tsv": "participant_id\tscore\nsub-01\t3\n"})
    expected = read_files(bids_root)
    parents = ["", "sub-01/", "sub-01/eeg/", "stimuli/", "phenotype/", "code/"]
    private = [parent + name for parent in parents for name in ("key.tsv", "study.toml")]
    private += ["code/eegdrive-written.json", "sub-01/.DS_Store", "README.bak"]
    directories = ["sourcedata/", "derivatives/", ".git/", "docs/", "logs/"]
    names = private + [f"{directory}x" for directory in directories]
    write_files(dict.fromkeys(names, "participant_id\tname\nsub-01\tAlice\n"))
    write_files({".bidsignore": "key.tsv\nAlice*\n"})
    registry = pack_dataset(bids_root, tmp_path / "out")
    assert sorted(caplog.messages[-1].split("\n  ")[1:]) == sorted(
        [*private, *directories, ".bidsignore"]
    )
    assert not any(b"Alice" in path.read_bytes() for path in registry.parent.iterdir())
    assert read_files(fetch_dataset(registry)) == expected


@pytest.mark.parametrize("reason", ["was modified", "another dataset"])
def test_protected_pack_needs_overwrite(bids_root, tmp_path, read_files, reason):
    output_directory = pack_dataset(bids_root, tmp_path / "out").parent
    if reason == "was modified":
        (output_directory / "sub-03.zip").write_text("edited")
    else:
        for path in bids_root.rglob("*.edf"):
            path.write_text(f"another {path.name}")
    shutil.rmtree(bids_root / "sub-03")
    before = read_files(output_directory)
    with pytest.raises(EegdriveError, match=reason):
        pack_dataset(bids_root, output_directory)
    assert read_files(output_directory) == before
    pack_dataset(bids_root, output_directory, overwrite=True)
    assert read_files(output_directory) == read_files(
        pack_dataset(bids_root, tmp_path / "new").parent
    )


def test_v1_pack_is_replaced_without_overwrite(tmp_path, read_files):
    stored = Path(__file__).parents[1] / "stored" / "v1"
    output_directory = shutil.copytree(stored / "packed", tmp_path / "out")
    pack_dataset(stored / "bids", output_directory)
    expected = read_files(stored / "bids")
    del expected["code/eegdrive-written.json"]
    assert read_files(fetch_dataset(output_directory)) == expected
    assert read_files(fetch_dataset(stored / "packed")) == expected


def test_repacking_removes_withdrawn_subject(bids_root, tmp_path):
    pack_dataset(bids_root, tmp_path / "out")
    assert (fetch_dataset(tmp_path / "out") / "sub-02").exists()
    shutil.rmtree(bids_root / "sub-02")
    pack_dataset(bids_root, tmp_path / "out")
    assert not (tmp_path / "out" / "sub-02.zip").exists()
    assert not (fetch_dataset(tmp_path / "out") / "sub-02").exists()


def test_pack_with_invalid_paths_changes_nothing(bids_root, tmp_path, read_files):
    (tmp_path / "existing").mkdir()
    (tmp_path / "existing" / "sub-01.zip").write_text("user data")
    before = read_files(tmp_path)
    for bids, out, message in [
        (bids_root, tmp_path / "existing", "not written by `eegdrive pack`"),
        (bids_root, bids_root / "packed", "inside the dataset"),
        (bids_root, tmp_path / "existing" / "sub-01.zip", "Cannot write in"),
        (tmp_path / "existing", tmp_path / "out", "not a BIDS dataset"),
        (tmp_path / "bids-roo", tmp_path / "out", "Did you mean 'bids-root'"),
    ]:
        with pytest.raises(EegdriveError, match=message):
            pack_dataset(bids, out)
    assert read_files(tmp_path) == before


def test_pack_rejects_incomplete_or_empty_dataset(bids_root, tmp_path):
    for subject in bids_root.glob("sub-*"):
        shutil.rmtree(subject)
    with pytest.raises(EegdriveError, match="no subject"):
        pack_dataset(bids_root, tmp_path / "out")
    (bids_root / "code").mkdir()
    (bids_root / "code" / "eegdrive.json").write_text('{"complete": false}')
    with pytest.raises(EegdriveError, match="did not finish"):
        pack_dataset(bids_root, tmp_path / "out")


def parse_text(text):
    return parse_registry(text.encode(), "registry.txt")


def test_registry_format_version_1():
    assert format_registry(ARCHIVES) == TEXT
    assert parse_text(TEXT) == parse_text(TEXT.replace("\n", "\r\n")) == ARCHIVES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a registry"),
        ("<!doctype html>", "starts with '<!doctype"),
        (TEXT.replace("pack 1", "pack 3"), "Upgrade"),
        (TEXT.replace("sub-01", "../sub-01"), "invalid at line 4"),
        (TEXT.replace("sub-01.zip", "dataset.zip"), "invalid at line 4"),
        (TEXT.replace("\nsub-01", "\n# sub-01"), "invalid at line 4"),
        (format_registry(ARCHIVES[1:]), "must list dataset.zip"),
    ],
)
def test_invalid_registry_error_message(text, message):
    with pytest.raises(EegdriveError, match=message):
        parse_text(text)


def test_truncated_registry_is_rejected():
    for length in range(len(TEXT) - 1):
        with pytest.raises(EegdriveError):
            parse_text(TEXT[:length])


@given(st.integers(0, len(TEXT)), st.integers(0, 5), st.text(max_size=5))
def test_mutated_registry_yields_no_other_names(position, removed, inserted):
    try:
        archives = parse_text(TEXT[:position] + inserted + TEXT[position + removed :])
    except EegdriveError:
        return
    assert [archive.name for archive in archives] == ["dataset.zip", "sub-01.zip"]


@given(st.lists(st.sampled_from(["a", ".", "..", "/", "\\", "C:", " ", "nul"])).map("".join))
def test_portable_path_stays_inside_root(name):
    paths = [PurePosixPath(name), PureWindowsPath(name)]
    escapes = any(p.anchor or not p.parts or ".." in p.parts or "nul" in p.parts for p in paths)
    assert not (escapes and is_portable(name))
    assert is_portable(f"sub-01/a{name.count('a')}.eeg")


def test_conversion_lock_and_staging_directory_are_not_packed(bids_root, tmp_path, read_files):
    expected = read_files(bids_root)
    (bids_root / ".eegdrive-convert.lock").touch()
    shutil.copytree(bids_root / "sub-01", bids_root / ".eegdrive-staging" / "sub-01")
    archives = pack_dataset(bids_root, tmp_path / "out").parent.glob("*.zip")
    assert {name for path in archives for name in list_members(path)} == expected.keys()


def test_referenced_stimulus_in_nested_docs_directory_is_packed(bids_root, tmp_path):
    (bids_root / "stimuli" / "docs").mkdir()
    (bids_root / "stimuli" / "docs" / "page.png").touch()
    (bids_root / "task-a_events.tsv").write_text('"onset"\t"stim_file"\n0\t"docs/page.png"\n')
    archive = pack_dataset(bids_root, tmp_path / "out").with_name("dataset.zip")
    assert [n for n in list_members(archive) if "stimuli" in n] == ["stimuli/docs/page.png"]


def add_subjects(bids_root, numbers):
    for label in (f"{number:02}" for number in numbers):
        (bids_root / f"sub-{label}/eeg").mkdir(parents=True)
        (bids_root / f"sub-{label}/eeg/sub-{label}_task-a_eeg.edf").write_text(label)


def test_pack_has_at_most_100_files(bids_root, tmp_path, read_files, serve_directory):
    site = tmp_path / "site"
    server = serve_directory(site)
    add_subjects(bids_root, range(4, 99))
    assert pack_dataset(bids_root, site).read_text().startswith("# eegdrive-pack 1\n")
    assert len(read_files(site)) == 100
    out = fetch_dataset(server.url, tmp_path / "out", subjects=["01"])

    add_subjects(bids_root, [99])
    stock = pooch.Pooch(site, "")
    stock.load_registry(pack_dataset(bids_root, site))
    assert {*stock.registry, "registry.txt"} == read_files(site).keys()
    assert len(stock.registry) == 51
    server.requests.clear()
    for subject in ["01", "03", "04"]:
        fetch_dataset(server.url, out, subjects=[subject])
        assert max(path.name for path in out.glob("sub-*")) == f"sub-{subject}"
    assert [name for name in server.requests if name != "registry.txt"] == ["group-02.zip"]
    assert read_files(fetch_dataset(server.url, out)) == read_files(bids_root)

    add_subjects(bids_root, range(100, 197))
    assert len(read_files(pack_dataset(bids_root, site).parent)) == 100


def test_group_that_contradicts_registry_is_rejected(bids_root, tmp_path, monkeypatch):
    monkeypatch.setattr(archive_module, "_MAX_SUBJECT_FILES", 2)
    registry = pack_dataset(bids_root, tmp_path / "site")
    text, digest = registry.read_text(), parse_text(registry.read_text())[1].sha256
    for invalid_text in (text.replace(digest, "0" * 64), text.replace("sub-01", "sub-09")):
        registry.write_text(invalid_text)
        with pytest.raises(EegdriveError, match=r"group-01\.zip does not hold the sub-0"):
            fetch_dataset(registry)


def test_stored_pack_of_format_version_2(read_files):
    stored = Path(__file__).parents[1] / "stored"
    assert not (fetch_dataset(stored / "v2/packed", subjects=["P02"]) / "sub-P01").exists()
    actual, expected = (read_files(fetch_dataset(stored / v / "packed")) for v in ("v2", "v1"))
    assert actual == expected
