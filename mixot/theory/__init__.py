"""Whether a kernel, at a measure, can be estimated, and how fast."""
