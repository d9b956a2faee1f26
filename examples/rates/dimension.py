"""The same error grows as d^(1/4), here with two atoms and 2000 rows."""

from common import Reproduction
from high_dimension import error


def experiment(key, d):
    return error(key, 2000, d, 2)


REPRODUCTION = Reproduction(
    "dimension", experiment, [8, 24, 72], (2, 20), {"W_1": 1 / 4}, variable="d"
)

if __name__ == "__main__":
    REPRODUCTION.main()
