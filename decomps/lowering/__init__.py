"""Steps of a definition that a backend lacks, written in what it has."""
