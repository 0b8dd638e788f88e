"""The one period on which each angle is sampled and integrated."""

import numpy as np

from pymc_lgs.arrays import Array

_TURN = 2 * np.pi


class Periods:
    """Any period serves, but one that ends inside a mode cuts that mode in two.

    Parameters
    ----------
    angles : ndarray
        Which coordinates of a point are angles. Each begins with the period from -pi to pi.
    """

    def __init__(self, angles: Array) -> None:
        self.angles = angles
        self._starts = np.full(angles.sum(), -np.pi)

    def contain(self, points: Array) -> Array:
        """Return whether all the angles of each row lie in their periods."""
        return (abs(points[:, self.angles] - self._starts - np.pi) <= np.pi).all(axis=1)

    def wrapped(self, points: Array) -> Array:
        """Return the points with their angles moved into the periods by whole turns."""
        points = np.array(points, float)
        points[..., self.angles] = self._starts + (points[..., self.angles] - self._starts) % _TURN
        return points

    def avoid(self, points: Array) -> None:
        """End each period in the middle of the widest gap between the rows' angles."""
        angles = np.sort(points[:, self.angles] % _TURN, axis=0)
        gaps = np.diff(angles, axis=0, append=angles[:1] + _TURN)
        middles = np.take_along_axis(angles + gaps / 2, gaps.argmax(axis=0)[None], axis=0)[0]
        self._starts = middles % _TURN - _TURN
