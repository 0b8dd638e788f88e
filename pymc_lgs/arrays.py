"""Array type aliases."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Seed = int | Sequence[int] | Array | np.random.Generator | np.random.SeedSequence | None
