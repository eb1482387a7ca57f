"""Jobs from a script, a notebook or the command line: submit, follow, cancel, resume, clean up."""
