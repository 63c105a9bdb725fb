"""From a published checkpoint to a folder that an app can use. It has no lowering logic."""
