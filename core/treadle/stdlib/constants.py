"""Mathematical constants. They are Python floats, so in a kernel they take the type of what they meet."""

import math

E = e = math.e
PI = pi = math.pi
HALF_PI = half_pi = math.pi / 2
TAU = tau = math.tau
PHI = phi = (1 + math.sqrt(5)) / 2
LN2 = ln2 = 0.6931471805599453
LN10 = ln10 = 2.302585092994046
LOG2E = log2e = 1.4426950408889634
LOG10E = log10e = 0.4342944819032518
INF = inf = math.inf
NAN = nan = math.nan
