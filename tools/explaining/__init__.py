"""`primrefs explain`: one op on one screen."""
