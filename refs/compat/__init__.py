"""torch's private APIs, probes of the installed release, and DTensor."""
