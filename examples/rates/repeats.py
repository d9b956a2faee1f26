"""200 groups of N draws from one atom: atoms converge as N^(-1/2), and weights not at all."""

from common import Reproduction
from products import errors


def experiment(key, size):
    return errors(key, 200, size)


REPRODUCTION = Reproduction(
    "repeats", experiment, [4, 32, 256], (15, 150), {"atoms": -1 / 2, "weights": 0}, variable="N"
)

if __name__ == "__main__":
    REPRODUCTION.main()
