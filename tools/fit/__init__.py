"""`primrefs fit`: measuring a backend, and choosing the decompositions that do it good."""
