"""Proofs of the rules for every float, on Bitwuzla. docs/proofs.md says what they cover."""
