"""The table. The first row that covers a key answers it; a key that moves is then looked up again.

After a change here, run `python -m configs.generate`.
"""

from configs.verl.no_effect import NO_EFFECT
from configs.verl.not_built import NOT_BUILT, THE_REST
from configs.verl.spellings import SPELLINGS

TABLE = [*SPELLINGS, *NOT_BUILT, *NO_EFFECT, THE_REST]
