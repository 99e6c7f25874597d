"""`primrefs run`: an unedited program on the refs."""
