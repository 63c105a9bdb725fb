"""The torch modules that go around a published model, so that its methods have the signatures that apps call."""
