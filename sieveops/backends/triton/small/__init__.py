"""The ops with one short kernel each."""
