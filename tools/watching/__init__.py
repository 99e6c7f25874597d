"""`primrefs watch`: where a running program's NaN is born, and which harmful edges it meets.

`nans/` does the first. For the second, `observer` sees the ops that have edge tables, and has
`conditions` count their edges. `session` joins the two.
"""
