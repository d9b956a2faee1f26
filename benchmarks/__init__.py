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
    "bayes",
    "topics",
    "study",
    "steps",
    "first_call",
    "criteria",
)
