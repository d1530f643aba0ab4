"""Starting and watching trainer processes."""
