"""The files of deploy/, and their topology in Linux namespaces."""
