"""All that a resume needs: the job record, code, checkpoints and results."""
