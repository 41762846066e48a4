"""Going: use `rlaunch.curves.discovery`."""

from rlaunch.curves.discovery import HOOK_VARIABLE
from rlaunch.curves.discovery import with_hook as with_hook

CLAIMS_VARIABLE = HOOK_VARIABLE
