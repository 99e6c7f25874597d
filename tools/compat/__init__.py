"""All that the tools need from torch's private APIs."""
