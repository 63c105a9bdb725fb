"""Where the bundled rules and schemas are."""

from pathlib import Path

# A wheel carries rules/ and schema/ inside the package; a checkout has them beside it.
_PACKAGE = Path(__file__).resolve().parents[2]
DATA = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
BUNDLED = DATA / "rules"
