"""Running a target so that nothing it does can end the check or sway the judge."""
