"""The inputs that an op is checked on."""
