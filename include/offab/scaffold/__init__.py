"""`offab init`: writes a new project, with settings inferred from a sample of its log."""
