"""`Op`, and the signatures: promotion, `out=`, in-place forms and argument errors."""
