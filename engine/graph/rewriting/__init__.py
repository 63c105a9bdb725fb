"""Changes the FX graph as the rules' `replace:` says, before it is partitioned."""
