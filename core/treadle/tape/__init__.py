"""Recording launches, and running them backwards or with tangents."""

from treadle.runtime import recording
from treadle.tape.forward import Forward
from treadle.tape.manual import AdjointLauncher
from treadle.tape.shadow_tape import ShadowTape
from treadle.tape.tape import Tape

__all__ = ["Forward", "ShadowTape", "Tape"]

recording.adjoint_launcher = AdjointLauncher
