"""Following and stopping a run whose launcher is another process: detached, in a scheduler's job, or on `--via`."""
