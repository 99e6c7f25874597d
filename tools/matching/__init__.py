"""`assert_matches`: one kernel against one reference."""
