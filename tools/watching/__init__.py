"""`primrefs watch`: the lines of a running program at which an op meets a harmful edge."""
