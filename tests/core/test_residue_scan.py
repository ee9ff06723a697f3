"""The residue scan, while files change under it."""

from harness import make_canary

from efface.diagnostics.residue import read_contents


def test_bytes_that_move_to_a_new_file_during_a_scan_are_found(stack):
    canary = make_canary().encode()
    (directory := stack.home / "moved").mkdir()  # The files directly in the home are read first.
    (old_path := directory / "old").write_bytes(canary)
    blocks = read_contents(stack.settings, len(canary))
    _, first_block = next(blocks)
    assert canary not in first_block

    new_path = old_path.rename(directory / "new")
    locations = [location for location, block in blocks if canary in block]
    new_path.unlink()
    directory.rmdir()

    assert locations == ["other files"]
