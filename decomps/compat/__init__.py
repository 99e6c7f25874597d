"""All that the decompositions need from torch's private APIs."""
