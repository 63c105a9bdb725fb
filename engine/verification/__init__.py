"""A lowered program's values against eager's."""
