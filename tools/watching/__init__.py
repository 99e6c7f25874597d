"""`primrefs watch`: where a running program's NaN starts, and which harmful edges it meets.

`nans/` finds the first, and `advice/` its cure. For the second, `observer` sees the ops that have
edge tables, and has `conditions` count their edges. `session` joins the two.
"""
