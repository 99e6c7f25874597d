"""Text that is generated from the ops: `explain`, and pages of the manual."""
