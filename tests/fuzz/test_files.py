"""The short form of fuzzing the files that are not models."""

import pytest

from tests.fuzz.campaign import Campaign
from tests.fuzz.targets_files import TARGETS


def test_sound_files_run_and_damaged_ones_make_no_finding(tmp_path):
    pytest.importorskip("PIL")
    campaign = Campaign(tmp_path, [target.name for target in TARGETS])
    # Sound ones show that a target gets as far as training, and does not merely refuse everything.
    sound = [f"{name}/{next(iter(samples))}/sound" for name, samples in campaign.samples.items()]
    tally = campaign.run(sound)
    assert tally.total["clean"] == tally.total["reached a C kernel"] == len(sound), tally
    tally = campaign.run(campaign.cases(30, seed=0))
    assert not tally.findings, tally
