"""The real small model of the tests, at the commit whose answers they expect. Importing this downloads it."""

from warmroute.cli.demo import MODEL as SMOL_NAME
from warmroute.cli.demo import REVISION as SMOL_REVISION
from warmroute_host.checkpoint import Checkpoint

SMOL = str(Checkpoint.open(SMOL_NAME, weights=True, revision=SMOL_REVISION).folder)
