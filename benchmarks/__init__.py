"""Each name is a module with `rows()` of comparisons or a `report()`, or both."""

NAMES = (
    "accelerator",
    "batches",
    "families",
    "grouped",
    "multivariate",
    "npmle",
    "order",
    "transport",
    "uncertainty",
    "study",
    "steps",
    "first_call",
    "criteria",
)
